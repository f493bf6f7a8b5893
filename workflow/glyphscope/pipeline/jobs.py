"""What all rules share: the command, the conditions for a rerun, and the resource requests."""

import json
import math
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from glyphscope.artifacts import SINGLE_THREADED_RECOGNISERS
from glyphscope.pipeline.code_digest import hash_estimator_code, hash_step_code
from glyphscope.pipeline.forkserver import CLIENT
from glyphscope.pipeline.sources import Sources
from glyphscope.pipeline.study import Study, Wildcards
from glyphscope.search import sizes
from glyphscope.steps.graph import STEPS, get_analysis_rule
from glyphscope.steps.paths import INGESTED
from glyphscope.steps.step import get_dotted_value, select_config
from glyphscope.utils.parallel import get_cpu_count, read_memory_limits
from glyphscope.utils.resources import ResourceModel, ResourceRequest, estimate_resources

_LAUNCHER = Path(__file__).with_name("launch.py")
_MAX_GROUPED_IMAGES = 20_000  # on a cluster, the jobs of a smaller data set are submitted together
_BYTES_PER_IMAGE = 200  # of a compressed source; estimates the image count before `ingest`
_MAX_ESTIMATED_IMAGES = 2_000_000


@cache
def _read_image_count(metadata_path: Path, mtime_ns: int) -> int:
    return int(json.loads(metadata_path.read_text("utf-8"))["image_count"])


def _resolve_value(value: Any, wildcards: Wildcards) -> Any:
    return value(wildcards) if callable(value) else value


def _resolve_settings(values: Mapping[str, Any], wildcards: Wildcards) -> dict[str, Any]:
    return {name: _resolve_value(value, wildcards) for name, value in values.items()}


def _is_local(workflow: Any) -> bool:
    return not (workflow.non_local_exec or workflow.remote_exec)


def uses_worker(workflow: Any) -> bool:
    return _is_local(workflow) and not workflow.deployment_settings.deployment_method


def _get_interpreter_command(workflow: Any, step_name: str, settings: dict[str, Any]) -> list[str]:
    if uses_worker(workflow):
        return [sys.executable, "-P", "-S", str(CLIENT), step_name]
    uses_conda = "conda" in map(str, workflow.deployment_settings.deployment_method)
    # The conda environment of a user's command need not contain Python.
    for recogniser in settings.get("recognisers", {}).values():
        uses_conda &= not (recogniser["command"] and recogniser["conda"])
    return ["python" if uses_conda else sys.executable, "-P", str(_LAUNCHER)]


class Jobs:
    def __init__(self, study: Study, workflow: Any) -> None:
        self.study = study
        self.workflow = workflow
        self._config = study.config.model_dump(mode="json")
        self._memory_bytes = min([psutil.virtual_memory().total, *read_memory_limits()])
        self._resource_models = {name: step.resources for name, step in STEPS.items()} | {
            get_analysis_rule(analysis.name): analysis.rates
            for section in study.all_sections.values()
            for analysis in section.analyses
        }

    def bind_sources(self, method: Callable[[Sources], Any]) -> Callable[[Wildcards], Any]:
        """Return a function of a job's wildcards that calls `method` on its data set's sources."""
        return lambda wildcards: method(self.study.sources[wildcards.name])

    def make_params(
        self,
        step_name: str,
        config: Iterable[str] = (),
        settings: Mapping[str, Any] | None = None,
        context: Mapping[str, Any] | Callable[[Wildcards], Mapping[str, Any]] | None = None,
        watch: Iterable[str] = (),
        code: Any = (),
        user_code: Callable[[Wildcards], str] | None = None,
    ) -> dict[str, Any]:
        """Return a rule's `params`. A change to any argument except `context` reruns its jobs.

        Args:
            step_name: The step that the rule runs.
            config: The dotted config keys that the step reads. They may contain wildcards.
            settings: Other values, or functions of the wildcards, by name.
            context: Values that do not affect the outputs, such as absolute paths.
            watch: Keys of `Sources.digests`, the digests of the user's data files.
            code: Further files or step names whose code the outputs depend on.
            user_code: Returns a digest of the user's own code.
        """

        def get_config(wildcards: Wildcards) -> dict[str, Any]:
            return select_config(self._config, [key.format(**wildcards) for key in config])

        def serialise_dependencies(wildcards: Wildcards) -> str:
            job_config = get_config(wildcards)
            digests = {key: self.study.sources[wildcards.name].digests.get(key) for key in watch}
            digests["code"] = hash_step_code(step_name, *_resolve_value(code, wildcards))
            if user_code:
                digests["user_code"] = user_code(wildcards)
            job_settings = _resolve_settings(settings or {}, wildcards)
            return json.dumps([job_config, job_settings, digests], sort_keys=True)

        # Snakemake does not track a param that takes `input`, so absolute paths cause no rerun.
        def build_command(
            wildcards: Wildcards, input: Any, output: Any, threads: int, resources: Any
        ) -> str:
            job_settings = _resolve_settings(settings or {}, wildcards)
            job_context = dict(_resolve_value(context, wildcards) or {})
            job_context["code"] = hash_step_code(step_name, *_resolve_value(code, wildcards))
            if name := wildcards.get("name"):
                job_context["reference"] = self.study.get_reference_name(name)
            job_spec = {
                "step": step_name,
                "input": dict(input.items()),
                "output": dict(output.items()),
                "wildcards": dict(wildcards.items()),
                "config": get_config(wildcards),
                "settings": job_settings,
                "context": job_context,
                "threads": threads,
                "requested": {
                    "asked_mb": resources.get("mem_mb"),
                    "asked_minutes": resources.get("runtime"),
                },
            }
            interpreter = _get_interpreter_command(self.workflow, step_name, job_settings)
            stdin = shlex.quote(json.dumps(job_spec, default=str))
            return f"{shlex.join(interpreter)} <<< {stdin}"

        return {"tracked": serialise_dependencies, "command": build_command}

    def make_analysis_params(self, name: str, config: Iterable[str] = ()) -> dict[str, Any]:
        """Return the `params` of the rule that runs the analysis `name`."""
        section, analysis = self.study.get_analysis(name)
        if set(config) != set(analysis.settings):
            raise ValueError(f"the rule of `{name}` must list {analysis.settings}; got {config}")
        settings = {
            "section": section.location,
            "analysis": name,
            "needs": analysis.needs,
            "columns": analysis.columns,
        }
        code = [section.directory / f"{name}.py"]
        return self.make_params("analyse", config, settings, self.study.get_plan_context, code=code)

    def make_figure_params(self, name: str, is_comparison: bool = False) -> dict[str, Any]:
        """Return the `params` of a rule that draws figures of the section `name`."""
        section = self.study.all_sections[name]
        figures = [section.comparison] if is_comparison else section.figures
        return self.make_params(
            "draw",
            config=["figures.dpi", "figures.font_size"],
            settings={"section": section.location, "figures": list(map(vars, figures))},
            code=[section.directory / "figures.py"],
        )

    def hash_classifier_code(self, wildcards: Wildcards) -> str:
        """Return a digest of the user's estimator for the wildcard `model`, if it has one."""
        estimator = self._config["classifiers"]["models"][wildcards.model].get("estimator")
        return hash_estimator_code(str(estimator)) if estimator else ""

    def describe_rule(self, name: str, description: str) -> None:
        """Set the docstring of the rule just defined. Snakemake accepts only a literal one."""
        for rule in list(self.workflow.rules)[-1:]:
            if rule.name.endswith(name):  # an importing Snakefile may rename or exclude it
                rule.docstring = description

    def _estimate_image_count(self, name: str | None, is_ingest: bool = False) -> int:
        if name not in self.study.sources:
            return 0
        metadata_path = Path(INGESTED["ingest_metadata"].format(name=name))
        if not is_ingest and metadata_path.exists():
            return _read_image_count(metadata_path, metadata_path.stat().st_mtime_ns)
        # A job on a cluster already has its resources, and must not walk the source for them.
        byte_count = (
            self.study.sources[name].image_listing[1] if self.workflow.is_main_process else 0
        )
        return min(byte_count // _BYTES_PER_IMAGE, _MAX_ESTIMATED_IMAGES)

    def _strip_rule_prefix(self, rule_name: str) -> str:
        """Return the name without the prefix that an importing Snakefile may have added."""
        matches = (name for name in self._resource_models if rule_name.endswith(name))
        return max(matches, key=len, default="")

    def _estimate_resources(self, rule_name: str, wildcards: Wildcards) -> ResourceRequest:
        rule_name = self._strip_rule_prefix(rule_name)
        model = self._resource_models.get(rule_name, ResourceModel())
        name = wildcards.get("name")
        image_count = self._estimate_image_count(name, rule_name == "ingest")
        if rule_name.startswith("field_"):
            image_count += self._estimate_image_count(self.study.get_reference_name(name))
        if (
            wildcards.get("recogniser") in SINGLE_THREADED_RECOGNISERS
        ):  # running its folds in parallel is faster
            model = model._replace(threads=1)
        bit_count = self.study.sources[name].dataset.size ** 2 if image_count else 0
        pair_count = 0.0
        if model.is_search:
            shard_count = int(wildcards.get("shards", 1))
            query_count = math.ceil(self.study.count_queries(image_count) / shard_count)
            prototype_count = round(image_count * float(wildcards.get("fraction", 1)))
            pair_count = sizes.estimate_pair_count(query_count, prototype_count, bit_count)
        kernel_size = 0
        if rule_name in ("tune", "classify", "sweep"):
            limit_key = "pca.train" if rule_name == "sweep" else "classifiers.max_train"
            kernel_size = min(image_count, get_dotted_value(self._config, limit_key))
            kernel_size //= 1 if wildcards.model == "polynomial_svm" else 3
        return estimate_resources(
            model, image_count, bit_count, self.study.config.k, pair_count, kernel_size
        )

    def get_threads(self, wildcards: Wildcards, rulename: str) -> int:
        thread_count = self._estimate_resources(rulename, wildcards).threads
        if _is_local(self.workflow):
            return min(thread_count, get_cpu_count())
        # The cluster node evaluates this again, and must agree without the size of the source.
        is_ingest = self._strip_rule_prefix(rulename) == "ingest"
        return STEPS["ingest"].resources.threads if is_ingest else thread_count

    @property
    def resources(self) -> dict[str, Any]:
        def get_request(field: str, wildcards: Wildcards, attempt: int, rulename: str) -> int:
            """Return the estimate of `field`, doubled for each retry."""
            request = self._estimate_resources(rulename, wildcards)
            return int(getattr(request, field) * 2 ** (attempt - 1))

        def get_machine_share(wildcards: Wildcards, threads: int, rulename: str) -> int:
            """Return thousandths of this machine, so `--cores 16` cannot oversubscribe it."""
            memory_bytes = self._estimate_resources(rulename, wildcards).mem_mb * 2**20
            fraction = max(threads / get_cpu_count(), memory_bytes / self._memory_bytes)
            return int(1000 * min(1, fraction)) if _is_local(self.workflow) else 0

        requests = {field: partial(get_request, field) for field in ("mem_mb", "runtime")}
        return requests | {"machine_share": get_machine_share}

    def get_group(self, wildcards: Wildcards) -> str | None:
        """Return the job group of a small data set, unless resources are overridden.

        A group requests the sum of its jobs' resources, so one rule's GPU or partition would apply
        to all. Excluding only that rule would make the group depend on itself.

        Data sets share no group. Snakemake would merge a field set's jobs with its reference's
        running group, and submit that again.
        """
        is_small = self._estimate_image_count(wildcards.name) < _MAX_GROUPED_IMAGES
        if not is_small or self.workflow.resource_settings.overwrite_resources:
            return None
        return f"small_set_{self.study.names.index(wildcards.name)}"

    def get_plain_list_files(self, wildcards: Wildcards) -> list[str]:
        """Return the plain neighbor lists as extra inputs, so that they overlap with `copies`.

        A group cannot overlap with it. If it had these jobs before that checkpoint, it would keep
        the job that the checkpoint replaces, and fail (Snakemake's issue 2151).
        """
        is_grouped = bool(self.workflow.non_local_exec_or_dryrun and self.get_group(wildcards))
        return self.study.list_plain_list_files(wildcards.name, waits_for_duplicates=is_grouped)
