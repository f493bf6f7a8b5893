// Look up a dataset's thumbnails, and render them as tiles and cards.
import { createElement } from "./dom.js";

const MIN_TILE_FRACTION = 0.3; // of the tile's side, so that a tiny image stays visible

// Returns null if `row` has no thumbnail. A negative `row` belongs to the reference dataset.
export function getThumbnail(dataset, row) {
  if (!(row in dataset.images)) return null;
  const [id, label, source, part, group, height, width, png] = dataset.images[row];
  const isReference = row < 0;
  const tileSize = dataset.tileSizes[Number(isReference)];
  const hash = dataset.hashes[row] ?? "";
  const flag = dataset.flags[row];
  return { id, hash, label, source, part, group, height, width, png, tileSize, isReference, flag };
}

// Returns every image whose name is in the page. Those without a thumbnail have no `png`.
export function getAllImages(dataset) {
  const rows = Object.keys(dataset.images).filter((row) => row >= 0);
  const namedImages = dataset.names.flatMap(([label, part, group, ids]) =>
    ids.map((id) => ({ id, label, part, group })),
  );
  return rows.map((row) => getThumbnail(dataset, row)).concat(namedImages);
}

// Returns `entries` in arrays of two if `isPaired`, and otherwise of one.
export function groupEntries(entries, isPaired) {
  const size = isPaired ? 2 : 1;
  return Array.from({ length: entries.length / size }, (_, index) =>
    entries.slice(index * size, (index + 1) * size),
  );
}

// Wraps two `nodes` so that no line break separates them. A single node is returned as it is.
export const createPair = (nodes) =>
  nodes.length > 1 ? createElement("span", { className: "pair" }, ...nodes) : nodes[0];

// All images of a dataset share one scale, so that a `c` stays smaller than a `C`.
export function createTile(image) {
  const longSide = Math.max(image.width, image.height);
  const fraction = Math.min(1, Math.max(longSide / image.tileSize, MIN_TILE_FRACTION));
  const img = createElement("img", { src: `data:image/png;base64,${image.png}`, alt: image.id });
  img.style.width = `${(100 * fraction * image.width) / longSide}%`;
  img.style.height = `${(100 * fraction * image.height) / longSide}%`;
  return createElement("span", { className: "glyph", title: image.id }, img);
}

export const formatLabel = (label) => (label.trim() ? label : label ? "(space)" : "no label");

export function formatOrigin(image) {
  const fields = [image.isReference && "reference", image.part, image.group && `by ${image.group}`];
  return fields.filter(Boolean).join(", ");
}

export function createCard(image, ...lines) {
  const caption = [...new Set(lines)]
    .filter(Boolean)
    .map((line) => createElement("span", {}, line));
  const label = createElement("b", {}, formatLabel(image.label));
  const figcaption = createElement("figcaption", {}, label, ...caption);
  return createElement("figure", { className: "card" }, image.png && createTile(image), figcaption);
}
