"""Isomap from the cached neighbour lists, with no new search."""

import numpy as np
import pandas as pd
from sklearn.manifold import Isomap

from glyphscope import Neighbors

graph = Neighbors.load(snakemake.input.lists).graph()
graph.data = np.sqrt(graph.data)  # a Hamming distance is a squared Euclidean one
places = Isomap(n_neighbors=10, n_components=2, metric="precomputed").fit_transform(graph)
table = pd.read_parquet(snakemake.input.patterns, columns=["id", "label"])
table.assign(x=places[:, 0], y=places[:, 1]).to_csv(snakemake.output[0], index=False)
