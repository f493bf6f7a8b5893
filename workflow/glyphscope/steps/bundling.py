"""The step that writes the paper bundle."""

import json
from pathlib import Path

from glyphscope.steps.step import Job, Outputs, declare_step
from glyphscope.utils.atomic import open_atomic
from glyphscope.utils.resources import ResourceModel


def remove_stale_files(directory: Path, file_names: list[str], manifest_path: Path) -> None:
    """Delete the files of an earlier bundle that are not in `file_names`, and record these.

    Only files that `manifest_path` lists are deleted, since users compile and edit in `directory`.
    """
    previous_names = json.loads(manifest_path.read_bytes()) if manifest_path.exists() else []
    for name in set(previous_names) - set(file_names):
        (directory / Path(name).name).unlink(missing_ok=True)
    with open_atomic(manifest_path) as file:
        json.dump(file_names, file, indent=1)


@declare_step("paper_bundle", "Writing the paper bundle", ResourceModel(base_mb=1500))
def write_paper_bundle(job: Job) -> Outputs:
    from glyphscope.bundle.writing import write_bundle
    from glyphscope.steps.reporting import load_dataset_results
    from glyphscope.tables import read_table

    write_bundle(
        job.output,
        job.settings["names_by_analysis"],
        load_dataset_results(job),
        read_table(job.input["claims"]),
        job.config,
    )
    directory = Path(job.context["directory"])
    remove_stale_files(directory, list(job.output), Path(job.context["manifest"]))
    return {}
