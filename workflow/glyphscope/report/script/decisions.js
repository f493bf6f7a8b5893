// The decisions of one dataset: those that the study has applied, and the pending choices.
import {
  expandBatch,
  findAppliedDownload,
  getKey,
  getOutcome,
  indexByKey,
  isDownloaded,
  isSuperseded,
  parseRow,
} from "./choices.js";
import { migrateVersion1 } from "./migration.js";
import { KeyValueStore } from "./storage.js";

const STORAGE_VERSION = 2;
const MAX_UNDO_STEPS = 200;
const getBatchKey = (queue) => `batch ${queue.batch.digest}`;

export class Decisions {
  constructor(dataset, catalog) {
    const prefix = `${JSON.stringify(["glyphscope", STORAGE_VERSION, location.pathname, dataset.name])} `;
    this.withdrawn = dataset.withdrawn;
    this.store = new KeyValueStore("localStorage", prefix);
    this.history = new KeyValueStore(
      "sessionStorage",
      `${prefix}${dataset.corrections} ${dataset.withdrawn.digest} `,
    );
    this.applied = indexByKey(dataset.applied.map(parseRow));
    const batches = dataset.queues.filter((queue) => queue.batch);
    this.batches = new Map(batches.map((queue) => [getBatchKey(queue), queue]));
    migrateVersion1(dataset, catalog, this.applied, this.store);
    this.discardSuperseded();
  }

  // Runs only on page load, so that an open tab never discards another tab's decisions.
  discardSuperseded() {
    const records = [...this.store.readAll()];
    const choices = records.flatMap(([key, record]) => this.expandRecord(key, record));
    const appliedDownload = findAppliedDownload(choices, this.applied, this.withdrawn);
    this.discardedBatchNames = [];
    for (const [key, record] of records) {
      const isOrphan = record.batchName !== undefined && !this.batches.has(key);
      if (isOrphan && !isDownloaded(record)) this.discardedBatchNames.push(record.batchName);
      if (isOrphan || isSuperseded(record, getOutcome(this.applied.get(key)), appliedDownload)) {
        this.store.write(key, null);
      }
    }
    this.reload();
  }

  expandRecord(key, record) {
    if (record.batchName === undefined) return [record];
    return this.batches.has(key) ? expandBatch(this.batches.get(key), record) : [];
  }

  // A batch is one record, regardless of its size. Any other decision on an image overrides it.
  reload() {
    this.records = this.store.readAll();
    this.singleChoices = new Map(
      [...this.records].filter(([, record]) => record.batchName === undefined),
    );
    this.batchChoices = new Map();
    const batches = [...this.records].filter(([key]) => this.batches.has(key));
    for (const [batchKey, record] of batches.sort(
      (first, second) => first[1].decidedAt - second[1].decidedAt,
    )) {
      for (const choice of this.expandRecord(batchKey, record)) {
        const key = getKey(choice);
        if (!this.applied.has(key) && !getOutcome(this.batchChoices.get(key))) {
          this.batchChoices.set(key, choice);
        }
      }
    }
    this.mergedDecisions = new Map([...this.batchChoices, ...this.applied, ...this.singleChoices]);
  }

  getDecision(image) {
    const decision = this.mergedDecisions.get(getKey(image));
    return decision?.action === "undo" ? undefined : decision;
  }

  // Includes the applied decisions, so that a downloaded file is self-contained.
  getAll() {
    return [...this.mergedDecisions.values()];
  }

  getEffective() {
    return this.getAll().filter(({ action }) => action !== "undo");
  }

  getUndownloaded() {
    return this.getAll().filter((decision) => decision.exported && !isDownloaded(decision));
  }

  getBatchAction(queue) {
    return this.records.get(getBatchKey(queue))?.action ?? "undo";
  }

  // A null `choice` removes the record. If it was already downloaded it is replaced instead, so
  // that the next download reverts it.
  writeChoice(key, choice) {
    const currentDecision = this.records.get(key);
    const { exported = [], downloadedAt } = currentDecision ?? this.batchChoices.get(key) ?? {};
    if (!choice && !currentDecision?.exported.length) return this.store.write(key, null);
    const fallback = this.applied.get(key) ?? this.batchChoices.get(key);
    this.store.write(key, {
      ...(choice ?? {
        ...currentDecision,
        action: fallback?.action ?? "undo",
        to: fallback?.to ?? "",
      }),
      base: getOutcome(this.applied.get(key)),
      withdrawal: this.withdrawn.digest,
      exported,
      downloadedAt,
    });
  }

  // Writes [key, choice] pairs as one step of the undo history.
  commitChanges(changes) {
    if (!changes.length) return;
    const steps = this.history.readAll().get("steps") ?? [];
    steps.push(changes.map(([key]) => [key, this.records.get(key) ?? null]));
    this.history.write("steps", steps.slice(-MAX_UNDO_STEPS));
    for (const [key, choice] of changes) this.writeChoice(key, choice);
    this.reload();
  }

  recordDecisions(decisions) {
    this.reload();
    const changes = [...indexByKey(decisions)].flatMap(([key, decision]) => {
      const currentDecision = this.mergedDecisions.get(key);
      if (getOutcome(currentDecision) === getOutcome(decision) && !currentDecision?.isFromBatch)
        return [];
      const isRemoval =
        decision.action === "undo" && !this.applied.has(key) && !this.batchChoices.has(key);
      return [[key, isRemoval ? null : decision]];
    });
    this.commitChanges(changes);
  }

  // `action` is accept, keep or undo.
  recordBatchDecision(queue, action) {
    this.reload();
    if (action === this.getBatchAction(queue)) return;
    const record = { batchName: queue.name, action, to: "", decidedAt: Date.now() };
    this.commitChanges([[getBatchKey(queue), action === "undo" ? null : record]]);
  }

  get canUndo() {
    return Boolean(this.history.readAll().get("steps")?.length);
  }

  // Reverts this tab's last step, and returns its keys.
  undo() {
    this.reload();
    const steps = this.history.readAll().get("steps") ?? [];
    const lastStep = steps.pop() ?? [];
    this.history.write("steps", steps);
    for (const [key, previousChoice] of lastStep) this.writeChoice(key, previousChoice);
    this.reload();
    return lastStep.map(([key]) => key);
  }

  markDownloaded() {
    const downloadedAt = Date.now();
    for (const [key, record] of this.records) {
      if (isDownloaded(record)) continue;
      const exported = [...record.exported, getOutcome(record)];
      this.store.write(key, { ...record, exported, downloadedAt });
    }
    this.reload();
  }
}
