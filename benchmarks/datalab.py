"""Run Datalab on a directory of labelled images, with their pixels as features."""

import sys
from pathlib import Path

import numpy as np
from cleanlab import Datalab
from datasets import Dataset, Image

if __name__ == "__main__":
    files = sorted(Path(sys.argv[1]).glob("*/*.png"))
    # This is faster than `load_dataset("imagefolder")`, which first writes a cache.
    columns = {"image": list(map(str, files)), "label": [file.parent.name for file in files]}
    dataset = Dataset.from_dict(columns).cast_column("image", Image())
    pixels = np.array([np.ravel(row["image"]) for row in dataset], np.float32) / 255
    lab = Datalab(dataset, label_name="label", image_key="image")
    lab.find_issues(features=pixels)
    issue_types = set(lab.get_issue_summary()["issue_type"])
    # Datalab skips a failed check without raising.
    assert {"label", "near_duplicate", "blurry"} <= issue_types, (
        f"checks missing from {issue_types}"
    )
    print(lab.get_issue_summary())
