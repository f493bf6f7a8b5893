import json

from glyphscope.steps import job_logs


def test_log_deleted_after_listing_is_skipped(tmp_path):
    """Snakemake removes a log as its job starts, and a user's rule can start at any time."""
    cost = {"stage": "pack", "data": "a"}
    (tmp_path / "pack.log").write_text(f"{job_logs.COST_PREFIX}{json.dumps(cost)}\n")
    (tmp_path / "label.log").write_text(f"{job_logs.ERROR_PREFIX}a: no labels\n")
    (tmp_path / "isomap.log").symlink_to(tmp_path / "missing")  # listed, but unreadable
    assert job_logs.read_job_costs(tmp_path, ["a"]) == [cost]
    assert job_logs.describe_failures(tmp_path, since=0) == ["glyphscope: a: no labels"]
