"""The path of each file of a study. `{name}` is the name of a data set."""

from glyphscope.artifacts import (
    ClassifierKey,
    CoverageKey,
    CurveKey,
    FeaturesKey,
    FieldFeaturesKey,
    FieldNeighborsKey,
    FieldPredictionsKey,
    LabelIssuesKey,
    NeighborsKey,
    OrderKey,
    PcaKey,
    SweepKey,
    TuningKey,
)

DATASET_DIRECTORY = "results/{name}"
COMPARISON_DIRECTORY = "results/comparison"
LAST_RUN = "results/provenance/last_run.json"  # not a rule's output, so a rerun does not delete it
CACHE = f"{DATASET_DIRECTORY}/cache"


def _make_cache_paths(*files: str) -> dict[str, str]:
    """Return cache paths by file stem, which is the name of the field that the file stores."""
    return {file.partition(".")[0]: f"{CACHE}/{file}" for file in files}


INGESTED = _make_cache_paths("ingest_metadata.json", "records.parquet")
PACKED = _make_cache_paths(
    "bits.npy",
    "grey.npy",
    "frames.npy",
    "boxes.npy",
    "fingerprints.npy",
    "is_inverted.npy",
    "preview.npz",
    "recipe.json",
)
LABELLED = _make_cache_paths(
    "summary.json",
    "codes.npz",
    "patterns.parquet",
    "decided.parquet",
    "skipped.parquet",
    "unlabelled.npy",
)
COPIES = _make_cache_paths("copies.npz")
COPIES_SHARD = CACHE + "/shards/copies/{stage}/{shard}of{shards}.npz"
# What `Glyphs.copies` reads in addition to SEARCH_INPUTS
EXCLUSION_INPUTS = COPIES | _make_cache_paths(
    "fingerprints.npy", "patterns.parquet", "decided.parquet"
)
DUPLICATE_FLAGS = f"{CACHE}/copied.json"  # whether duplicates exist, which the plan depends on
GLYPHS = _make_cache_paths("ingest_metadata.json", "images.arrow") | COPIES | PACKED | LABELLED
SEARCH_INPUTS = _make_cache_paths(
    "bits.npy", "summary.json", "codes.npz"
)  # the inputs of a leave-one-out search
ORDER = f"{CACHE}/{OrderKey().file}"

SHARD = CACHE + "/shards/{leave}/{fraction}_seed{seed}/{shard}of{shards}.npz"
NEIGHBORS = CACHE + "/neighbors/{leave}/{fraction}_seed{seed}.npz"
PLAIN_NEIGHBORS = f"{CACHE}/{NeighborsKey('row').file}"
CURVE_POINTS = f"{CACHE}/{CurveKey('{leave}', '{seed}').file}"  # type: ignore[arg-type]
TUNING = f"{CACHE}/{TuningKey('{model}', '{split}').file}"
FIT = f"{CACHE}/{ClassifierKey('{model}', '{split}', '{seed}').file}"  # type: ignore[arg-type]
COMPONENTS = f"{CACHE}/{PcaKey('{seed}').file}"  # type: ignore[arg-type]
FEATURES = f"{CACHE}/{FeaturesKey().file}"
LABEL_ISSUES = f"{CACHE}/{LabelIssuesKey().file}"
PREDICTIONS = CACHE + "/recognisers/{recogniser}/{training}_seed{seed}_{fold}.npz"
SWEEP = f"{CACHE}/{SweepKey('{model}', '{seed}').file}"  # type: ignore[arg-type]

FIELD_FEATURES = f"{CACHE}/{FieldFeaturesKey().file}"
COVERAGE = f"{CACHE}/{CoverageKey().file}"
FIELD_SHARD = CACHE + "/shards/field/{by}/{shard}of{shards}.npz"
FIELD_NEIGHBORS = f"{CACHE}/{FieldNeighborsKey('{by}').file}"
FIELD_PREDICTIONS = f"{CACHE}/{FieldPredictionsKey('{recogniser}', '{training}').file}"


def get_result_path(analysis: str) -> str:
    return f"{CACHE}/analyses/{analysis}.npz"


def get_table_path(name: str, directory: str = DATASET_DIRECTORY) -> str:
    return f"{directory}/tables/{name}.csv"


def get_table_paths(*names: str, directory: str = DATASET_DIRECTORY) -> dict[str, str]:
    return {f"{name}.csv": get_table_path(name, directory) for name in names}


def get_figure_path(figure: str, file_format: str, directory: str = DATASET_DIRECTORY) -> str:
    return f"{directory}/figures/{figure}.{file_format}"
