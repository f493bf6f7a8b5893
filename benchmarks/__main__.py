import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.row import HEADER, BenchmarkContext
from glyphscope.utils.parallel import get_cpu_count

BENCHMARK_NAMES = (
    "search",
    "index",
    "gpu",
    "packing",
    "tuning",
    "recognisers",
    "classifier",
    "forecast",
    "recogniser_forecast",
    "suspects",
    "field",
    "labelling",
    "field_large",
    "copies",
    "copies_large",
    "families",
    "audit",
    "audit_large",
    "default",
    "paper",
    "scans",
    "tenfold",
)

parser = argparse.ArgumentParser("python -m benchmarks", description="Print the benchmark table.")
parser.add_argument("data", type=Path, help="directory with mnist/, notmnist/ and qmnist-labels/")
parser.add_argument("--only", nargs="+", choices=BENCHMARK_NAMES, default=BENCHMARK_NAMES)
parser.add_argument("--output", type=Path, default=Path("results/benchmarks"))
options = parser.parse_args()

options.output.mkdir(parents=True, exist_ok=True)
print(HEADER)
for benchmark_name in options.only:
    with tempfile.TemporaryDirectory() as scratch_directory:
        bench = BenchmarkContext(
            options.data.resolve(), Path(scratch_directory), options.output, get_cpu_count()
        )
        for row in import_module(f"benchmarks.{benchmark_name}").run(bench):
            print(row, flush=True)
