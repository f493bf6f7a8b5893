"""The store behind `audit`, which runs a step in this process when its artifact is first used."""

from collections.abc import Iterable, Mapping
from typing import Any

import scipy.linalg  # noqa: F401  (its BLAS must be loaded for `threadpool_limits` to find it)
from threadpoolctl import threadpool_limits

from glyphscope.artifacts import (
    CLEANED,
    SINGLE_THREADED_RECOGNISERS,
    ArtifactKey,
    FeaturesKey,
    LabelIssuesKey,
    TrainingKey,
)
from glyphscope.config.settings import CommonSettings
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.duplicates.records import has_duplicates
from glyphscope.sections.needs import Need
from glyphscope.sections.plan import DatasetPlan
from glyphscope.sections.result import Result, merge_results
from glyphscope.sections.section import Section
from glyphscope.steps.graph import STEPS_BY_KEY_TYPE
from glyphscope.steps.reporting import run_analysis
from glyphscope.steps.step import ArtifactStore
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.resources import ResourceModel

_MAX_CONCURRENT_TRAININGS = 5  # each may take a gigabyte


class MemoryStore(ArtifactStore):
    reference: "MemoryStore | None"

    def __init__(
        self,
        glyphs: Glyphs,
        name: str,
        settings: CommonSettings,
        threads: int,
        reference: "MemoryStore | None" = None,
        values: Mapping[str, Any] | None = None,
    ) -> None:
        """`values` holds the user's in-memory `predictions` and `embeddings`."""
        self.glyphs = glyphs
        self.threads = threads
        self.reference = reference
        self._name = name
        self._settings = settings
        self._artifacts: dict[str, Any] = {}
        has_any_duplicates = (
            has_duplicates(glyphs.find_copies(threads)) or glyphs.families is not None
        )
        reference_plan = reference.plan if reference else None
        self.plan = DatasetPlan.from_metadata(
            vars(glyphs.summary), has_any_duplicates, settings, name, reference_plan
        )
        for recogniser_name, recogniser in self.plan.recognisers.items():
            if values and recogniser_name in values:
                recogniser["values"] = values[recogniser_name]
            if reference_plan:
                recogniser["reference"] = reference_plan.recognisers.get(recogniser_name)
        self.config = settings.model_dump(mode="json") | {"recognisers": self.plan.recognisers}

    def _limit_blas_threads(self, resources: ResourceModel, key: Any = None) -> threadpool_limits:
        """Apply the thread count of the matching job: matrix products depend on it in rounding."""
        if getattr(key, "recogniser", None) in SINGLE_THREADED_RECOGNISERS:
            return threadpool_limits(1)
        stores = [self, self.reference] if self.reference else [self]
        image_count = sum(store.glyphs.ingest_metadata.image_count for store in stores)
        return threadpool_limits(min(self.threads, resources.get_thread_count(image_count)))

    def _prepare_batch(self, key: ArtifactKey) -> list[Any]:
        """Return the keys to compute with `key`: all folds of a single-threaded recogniser."""
        if not isinstance(key, TrainingKey) or key.recogniser not in SINGLE_THREADED_RECOGNISERS:
            return [key]
        self.get(FeaturesKey())  # once, before the threads start
        if key.training == CLEANED:
            self.get(LabelIssuesKey())
        needs = Need.PREDICTIONS, Need.SMALLER, Need.CLEANED
        siblings = next(keys for keys in map(self.plan.list_keys, needs) if key in keys)
        return [sibling for sibling in siblings if sibling.recogniser == key.recogniser]

    def load_artifact(self, key: ArtifactKey) -> Any:
        if key.file not in self._artifacts:
            step = STEPS_BY_KEY_TYPE[type(key)]
            keys = self._prepare_batch(key)
            thread_count = min(self.threads, len(keys), _MAX_CONCURRENT_TRAININGS)
            with self._limit_blas_threads(step.resources, key):
                values = map_in_threads(lambda item: step.function(self, item), keys, thread_count)
                for item, value in zip(keys, values, strict=True):
                    self._artifacts[item.file] = step.decode(value)
        return self._artifacts[key.file]

    def get_shards(self, shard_type: Any, key: Any) -> list[Mapping[str, Any]]:
        step = STEPS_BY_KEY_TYPE[shard_type]
        with self._limit_blas_threads(step.resources):
            return [step.function(self, shard_type(*key, shard=0, shards=1))]

    def compute_results(self, sections: Iterable[Section]) -> dict[str, Result]:
        """Run the analyses of `sections`, and return each section's merged result by its name."""
        results = {}
        for section in sections:
            section_results = []
            for analysis in section.analyses:
                if analysis.applies(self._settings, self._name):
                    with self._limit_blas_threads(analysis.rates):
                        section_results.append(run_analysis(self, section, analysis))
            results[section.name] = merge_results(section_results)
        return results
