// An index of the dataset's images whose id and hash are in the page, with or without a thumbnail.
import { getBatchMembers, getKey, indexByKey, parseRow } from "./choices.js";
import { getThumbnail } from "./images.js";

const createImageRecord = ({ id, hash, label }) => ({
  id,
  hash,
  label,
  source: label,
  part: "",
  group: "",
});

export class Catalog {
  constructor(dataset) {
    const members = dataset.queues.filter((queue) => queue.batch).flatMap(getBatchMembers);
    const thumbnails = Object.keys(dataset.hashes).map((row) => getThumbnail(dataset, row));
    const images = members
      .concat(dataset.applied.map(parseRow))
      .map(createImageRecord)
      .concat(thumbnails);
    this.byKey = indexByKey(images);
    this.byId = new Map(images.map((image) => [image.id.normalize(), image]));
    this.isComplete = this.byId.size >= dataset.imageCount;
  }

  getImage(decision) {
    return this.byKey.get(getKey(decision)) ?? createImageRecord(decision);
  }

  // Returns `decision` with this page's hash for its image, or unchanged if no image matches.
  bindHash(decision) {
    const image = this.byId.get(decision.id.normalize());
    const getDigest = ({ hash }) => hash.split("-")[0];
    const isSameImage = image && (!decision.hash || getDigest(decision) === getDigest(image));
    return isSameImage ? { ...decision, hash: image.hash } : decision;
  }

  // Throws if `decisions`, which were loaded from a file, refer to another dataset's images.
  checkMembership(decisions) {
    const isKnown = (decision) => this.byKey.has(getKey(this.bindHash(decision)));
    const unknownDecisions = decisions.filter((decision) => !isKnown(decision));
    const mismatched = unknownDecisions.find(({ id }) => this.byId.has(id.normalize()));
    if (mismatched) throw new Error(`its hash for ${mismatched.id} is that of another image`);
    const isRecognised = (decision) =>
      isKnown(decision) &&
      (decision.hash ||
        ["", this.getImage(this.bindHash(decision)).source].includes(decision.label));
    const isMostlyUnknown = this.isComplete && 2 * unknownDecisions.length > decisions.length;
    if (decisions.length && (isMostlyUnknown || !decisions.some(isRecognised))) {
      const { id } = unknownDecisions[0] ?? decisions[0];
      throw new Error(
        `its images, such as ${id}, are not in this page; if it is for this set, apply it with the command`,
      );
    }
  }
}
