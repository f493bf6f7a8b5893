"""The kernels that the fork server compiles in advance are those that jobs call."""

from pkgutil import resolve_name

import numpy as np
import pytest

from glyphscope import load
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.pipeline.forkserver import precompile
from glyphscope.utils import jit


def list_signatures():
    return {(kernel, signature) for kernel in jit._dispatchers for signature in kernel.signatures}


@pytest.mark.slow
def test_tasks_compile_only_signatures_of_real_calls(small_dataset):
    images, labels = small_dataset
    shifted_images = np.roll(images, 1, axis=2)
    glyphs = load(np.concatenate([images, shifted_images]), np.concatenate([labels, labels]))
    make_group_folds(np.arange(len(glyphs)), glyphs.copies, glyphs.label_codes)
    expected_signatures = list_signatures()
    for name, task in precompile.TASKS_BY_KERNEL.items():
        task()
        assert jit.is_cached(resolve_name(name))
    assert list_signatures() == expected_signatures
    assert precompile.plan_compilation(2) == []


@pytest.mark.parametrize("core_count", [1, 2, 3, 16])
def test_each_missing_kernel_is_planned_once(monkeypatch, core_count):
    monkeypatch.setattr(precompile, "is_cached", lambda kernel: False)
    tasks = list(precompile.TASKS_BY_KERNEL.values())
    task_lists = precompile.plan_compilation(core_count)
    assert len(task_lists) == min(core_count, len(tasks))
    assert sorted(tasks.index(task) for row in task_lists for task in row) == [*range(len(tasks))]
