// Format and parse corrections files, in the CSV format that the study reads.

const COLUMNS = ["id", "label", "action", "new_label", "hash"];
const ACTIONS = ["keep", "relabel", "new", "drop", "undo"];

// A spreadsheet would evaluate such a cell, so it is escaped with a leading apostrophe.
const isFormula = (text) =>
  /^'*[=+\-@\t\r][\s\S]+$/.test(text) && !/^'*-[0-9]+(\.[0-9]+)?$/.test(text);

export function formatCsv(decisions) {
  const formatCell = (text) => `"${isFormula(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const lines = decisions.map(({ id, label, action, to, hash }) =>
    [id, label, action, to, hash].map(formatCell).join(","),
  );
  return `\ufeff${[COLUMNS.join(","), ...lines, ""].join("\n")}`;
}

function parseRows(text, delimiter) {
  const cellPattern = new RegExp(
    `(?: *"((?:[^"]|"")*)" *|([^${delimiter}\\r\\n]*))(${delimiter}|\\r\\n?|\\n|$)`,
    "gy",
  );
  const rows = [[]];
  for (const [, quoted, unquoted, terminator] of text.matchAll(cellPattern)) {
    const cell = quoted?.replaceAll('""', '"') ?? unquoted.trim();
    rows.at(-1).push(cell.startsWith("'") && isFormula(cell) ? cell.slice(1) : cell);
    if (terminator !== delimiter) rows.push([]);
  }
  return rows.filter((row) => row.some(Boolean));
}

export function parseCsv(text) {
  if (text.includes("\ufffd")) throw new Error("its text is not UTF-8; save it as CSV UTF-8");
  for (const delimiter of ",;\t") {
    const [header = [], ...rows] = parseRows(text.replace(/^\ufeff/, ""), delimiter);
    const columnIndices = COLUMNS.map((name) =>
      header.findIndex((cell) => cell.toLowerCase() === name),
    );
    if (columnIndices[0] < 0 || columnIndices[2] < 0) continue;
    return rows.map((row) => {
      const [id, label, rawAction, to, hash] = columnIndices.map((index) => row[index] ?? "");
      const action = rawAction.toLowerCase();
      const needsLabel = action === "relabel" || action === "new";
      if (!ACTIONS.includes(action) || (needsLabel && !to)) {
        throw new Error(
          `the action for ${id} must be keep, drop, or relabel with a new_label; got "${rawAction}"`,
        );
      }
      return { id, label, action, to: needsLabel ? to : "", hash: hash.toLowerCase() };
    });
  }
  throw new Error(`it needs the header ${COLUMNS.join(",")}`);
}
