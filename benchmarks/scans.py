"""Time `glyphscope run` on a directory of 400,000 PNG files."""

import shutil
from collections.abc import Iterator

from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, format_duration
from benchmarks.running import read_job_costs, time_cli


def run(bench: BenchmarkContext) -> Iterator[Row]:
    scan_directory = sets.write_scans(
        bench.data_directory, bench.scratch_directory / "scans", 50_000
    )
    seconds = time_cli(
        bench.scratch_directory, "run", scan_directory, "-o", "study", "--groups", "{group}_*.png"
    )
    workload = "The audit, 400,000 PNG files, 80 classes"
    job_costs = read_job_costs(bench.scratch_directory / "study")
    job_costs.to_csv(bench.output_directory / "scans_costs.csv", index=False)
    shutil.copy(
        bench.scratch_directory / "study/results/report.html",
        bench.output_directory / "scans_report.html",
    )
    yield Row(workload, format_duration(seconds))
    peak_mb = job_costs["peak_mb"].max()
    yield Row("The same, largest job", f"{peak_mb:,} MB")
