// Match a query against images, or against the rows of a listing.

const foldCase = (text) => text.normalize().toLowerCase();

// Returns the label that `query` stands for, or undefined if it is free text. A query that equals a
// label in any case is a label; otherwise "7" would match every id with a 7, and "a" the class "A".
function parseLabel(query, labels) {
  const term = query.trim() || query;
  const isLabel = term && labels.some((label) => foldCase(label) === foldCase(term));
  return isLabel ? term.normalize() : undefined;
}

// An id is relative to its dataset, so leading directories are removed until the rest of `path`
// is an id, or the directory or page of some. Case matters, since "a/" and "A/" are two classes.
function filterByPath(path, images) {
  const segments = path.replace(/\/$/, "").split("/");
  const ids = images.map(({ id }) => id.normalize());
  for (const start of segments.keys()) {
    const prefix = segments.slice(start).join("/");
    const isMatch = (id) => id.startsWith(prefix) && /^($|[/#:])/.test(id.slice(prefix.length));
    const matches = images.filter((_, index) => isMatch(ids[index]));
    if (matches.length) return matches;
  }
  return [];
}

// Returns the `images` that match `query`. `classes` are those of their dataset.
export function filterImages(query, images, classes) {
  const label = parseLabel(query, classes);
  if (label) return images.filter((image) => image.label.normalize() === label);
  const text = query.trim().normalize();
  const idMatches = images.filter(({ id }) => id.normalize() === text);
  if (idMatches.length) return idMatches;
  // A path that a file manager copied may have quotes and backslashes.
  const path = text.replace(/^(["'])(.*)\1$/, "$2").replaceAll("\\", "/");
  const pathMatches = path.includes("/") ? filterByPath(path, images) : [];
  if (pathMatches.length) return pathMatches;
  const term = foldCase(text);
  return images.filter(({ id, label, part, group }) =>
    [id, label, part, group].some((field) => foldCase(field).includes(term)),
  );
}

// Returns the `lines` that match `query`. Each has its `text`, and the `labels` that it refers to.
export function filterLines(query, lines) {
  const label = parseLabel(
    query,
    lines.flatMap((line) => line.labels),
  );
  return lines.filter(({ text, labels }) =>
    label
      ? labels.some((name) => name.normalize() === label)
      : foldCase(text).includes(foldCase(query.trim())),
  );
}
