#!/usr/bin/env bash
# Run the papers' study, and copy its main results beside this file.
# Usage: results/published/make.sh DATA, a directory laid out as for GLYPHSCOPE_TEST_DATA
set -euo pipefail
data=$(realpath "$1")
published=$(realpath "$(dirname "$0")")
checkout=$published/../..
mkdir -p "$checkout/results/papers"
cd "$checkout/results/papers"

ln -sfn "$data" data
cat >data.yaml <<EOF
datasets:
  - {name: mnist, preset: mnist, fit: stretch, path: data/mnist, groups: data/qmnist-labels}
  - {name: notmnist, preset: notmnist-small, path: $(echo data/notmnist/notMNIST_small*.tar.gz)}
EOF
snakemake all paper_bundle --cores 16 --snakefile "$checkout/Snakefile" \
    --configfile "$checkout/config/papers.yaml" data.yaml

cd results
rm -rf "$published"/{mnist,notmnist,comparison,provenance,paper}
cp -r paper "$published"
# Tables with a row for every pattern are too large to keep.
find claims.csv findings.txt provenance ./*/tables ./*/figures -type f -size -400k \
    ! -name '*.pdf' ! -name labels.csv ! -name suspects.csv ! -name splits.csv \
    ! -name 'last_run.*' ! -name paper_files.json -exec cp --parents {} "$published" \;
