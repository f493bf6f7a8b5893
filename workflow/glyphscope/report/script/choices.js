// A choice is a decision {id, hash, label, action, to} that is made in the page and not yet applied.
// Its stored record also has:
//   base: the outcome that the study had applied when the choice was made
//   withdrawal: the digest of the study's withdrawn corrections at that time
//   exported: the distinct outcomes that successive downloads contained for the image
//   downloadedAt: the time of the first download that contained the last of those

// A hash with a count suffix is shared by identical images, so only those keys include the id.
export const getKey = ({ id, hash }) => (hash && !hash.includes("-") ? hash : `${hash} ${id}`);

export function getOutcome(decision) {
  if (!decision || decision.action === "undo") return "";
  return `${decision.action === "new" ? "relabel" : decision.action} ${decision.to}`;
}

export const parseRow = ([id, hash, label, to, action]) => ({ id, hash, label, to, action });

export const indexByKey = (decisions) =>
  new Map(decisions.map((decision) => [getKey(decision), decision]));

export const getBatchMembers = (queue) => queue.batch.members.map(parseRow);

export const isDownloaded = (choice) => choice.exported.at(-1) === getOutcome(choice);

// Returns one choice per member for a batch's `record`, whose action is accept, keep or undo.
export function expandBatch(queue, record) {
  return getBatchMembers(queue).flatMap((member) => {
    const resolveAction = (action) => {
      if (action === "accept" && member.to !== member.label)
        return { action: "relabel", to: member.to };
      return { action: action === "accept" ? "keep" : action, to: "" };
    };
    const requiredLabel = { accept: member.to, keep: member.label }[record.action];
    if (requiredLabel === "") return []; // there is no label to accept or to keep
    const exported = record.exported.map((outcome) =>
      getOutcome(resolveAction(outcome.trim() || "undo")),
    );
    return [{ ...record, ...member, ...resolveAction(record.action), exported, isFromBatch: true }];
  });
}

// Returns the time of the latest download that the study applied, or -1. A download is identified
// by an outcome that no earlier one contained, so applying an older file keeps newer choices.
export function findAppliedDownload(choices, applied, withdrawn) {
  const withdrawnByKey = indexByKey(withdrawn.decisions.map(parseRow));
  const isEvidence = (choice) => {
    const outcome = getOutcome(choice);
    const isFirstExport = choice.exported.indexOf(outcome) === choice.exported.length - 1;
    if (!isDownloaded(choice) || !isFirstExport || outcome === choice.base) return false;
    const key = getKey(choice);
    const isWithdrawn =
      choice.withdrawal !== withdrawn.digest &&
      withdrawnByKey.has(key) &&
      getOutcome(withdrawnByKey.get(key)) === outcome;
    return isWithdrawn || getOutcome(applied.get(key)) === outcome;
  };
  return choices
    .filter(isEvidence)
    .reduce((latest, { downloadedAt }) => Math.max(latest, downloadedAt), -1);
}

// An applied file takes precedence over `choice`, even if its lines were edited or deleted.
export function isSuperseded(choice, appliedOutcome, appliedDownload) {
  if (!choice.exported.length)
    return appliedOutcome !== choice.base && appliedOutcome === getOutcome(choice);
  if (!isDownloaded(choice)) return false;
  const expected = [choice.base, ...choice.exported.slice(0, -1)];
  return choice.downloadedAt <= appliedDownload || !expected.includes(appliedOutcome);
}
