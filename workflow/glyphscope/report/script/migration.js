// Version 1 of the browser's storage format stored {id, label, action, to, over, downloadedAt} by id.
import { getKey, getOutcome } from "./choices.js";
import { KeyValueStore } from "./storage.js";

export function migrateVersion1(dataset, catalog, applied, store) {
  const prefix = `${JSON.stringify(["glyphscope", location.pathname, dataset.name])} `;
  const oldStore = new KeyValueStore("localStorage", prefix);
  const records = [...oldStore.readAll().values()].map(({ over, downloadedAt, ...fields }) => {
    const decision = catalog.bindHash({ ...fields, hash: "" });
    const base = over.replace(/^new /, "relabel ");
    const isOverridden = base !== getOutcome(applied.get(getKey(decision)));
    return { decision, base, isOverridden, version: downloadedAt };
  });
  // `downloadedAt` was the digest of the corrections that were applied at the download.
  const appliedVersions = new Set(
    records.filter((record) => record.isOverridden).map((record) => record.version),
  );
  for (const { decision, base, isOverridden, version } of records) {
    const exported = version === undefined ? [] : [getOutcome(decision)];
    const isApplied =
      exported.length && version !== dataset.corrections && appliedVersions.has(version);
    const choice = { ...decision, base, exported, downloadedAt: 0, withdrawal: "" };
    if (!isOverridden && !isApplied) store.write(getKey(decision), choice);
    if (!store.hasFailed) oldStore.write(decision.id, null);
  }
}
