// Download a review's decisions, load them from a file, and report those not yet downloaded.
import { formatCsv, parseCsv } from "./csv.js";
import { createElement, formatNumber } from "./dom.js";

export function downloadDecisions(review) {
  review.decisions.reload(); // another tab may have added decisions
  const file = new Blob([formatCsv(review.decisions.getAll())], { type: "text/csv" });
  const download = `${review.dataset.name}-corrections.csv`;
  createElement("a", { href: URL.createObjectURL(file), download }).click();
  review.decisions.markDownloaded();
  review.refresh();
}

export function getStorageStatus(decisions) {
  const undownloaded = decisions.getUndownloaded();
  const sentences = [
    undownloaded.length && `Not downloaded yet: ${formatNumber(undownloaded.length)}.`,
    undownloaded.some(({ exported }) => exported.length) &&
      "The downloaded file is out of date: download again.",
    undownloaded.length &&
      decisions.store.hasFailed &&
      "This browser's storage is full or disabled: download before you close the page.",
    ...decisions.discardedBatchNames.map(
      (name) => `Your decision on “${name}” was discarded, since its images have changed.`,
    ),
  ];
  return sentences.filter(Boolean).join(" ");
}

export function setUpFileControls(review, showDecided) {
  const { catalog, decisions } = review;
  review.findElement(".download").onclick = () => downloadDecisions(review);
  const fileInput = review.findElement("[type=file]");
  review.findElement(".load").onclick = () => fileInput.click();
  fileInput.onchange = async () => {
    const [file] = fileInput.files;
    try {
      const loadedDecisions = parseCsv(await file.text());
      catalog.checkMembership(loadedDecisions);
      decisions.recordDecisions(loadedDecisions.map((decision) => catalog.bindHash(decision)));
      showDecided();
      review.showMessage(`Loaded ${formatNumber(loadedDecisions.length)} from ${file.name}.`);
    } catch (error) {
      review.showMessage(`${file.name} was not loaded: ${error.message}.`);
    }
    fileInput.value = "";
  };
  addEventListener("beforeunload", (event) => {
    if (decisions.store.hasFailed && decisions.getUndownloaded().length) event.preventDefault();
  });
}
