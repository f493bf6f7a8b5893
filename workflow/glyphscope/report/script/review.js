// The review of one dataset: its queues, its item list, and decisions on items or a selection.
import { Catalog } from "./catalog.js";
import { getBatchMembers, getKey } from "./choices.js";
import { Decisions } from "./decisions.js";
import { createElement, createTableLink, formatNumber } from "./dom.js";
import { getThumbnail } from "./images.js";
import { setUpBatchControls } from "./review_batch.js";
import { downloadDecisions, getStorageStatus, setUpFileControls } from "./review_files.js";
import { createItemRow, selectTextOnFocus } from "./review_item.js";
import { filterImages } from "./search.js";

const PAGE_SIZE = 50;
const MAX_PRINTED_ITEMS = 3000;
const DECIDED_QUEUE = {
  name: "Decided",
  advice: "All that you have decided, here or in an applied file.",
};

export class Review {
  constructor(root, dataset) {
    Object.assign(this, { root, dataset, catalog: new Catalog(dataset), selected: new Set() });
    this.decisions = new Decisions(dataset, this.catalog);
    this.classListId = this.findElement("datalist").id;
    this.queues = [...dataset.queues, DECIDED_QUEUE];
    this.findElement("datalist").append(
      ...dataset.classes.map((label) => new Option(label, label)),
    );
    this.tabs = this.queues.map((queue) =>
      createElement("button", { onclick: () => this.openQueue(queue.name) }),
    );
    this.findElement(".tabs").append(...this.tabs);
    this.bindListEvents();
    setUpFileControls(this, () => this.openQueue(DECIDED_QUEUE.name));
    this.refreshBatchControls = setUpBatchControls(this);
    this.openQueue(this.queues[0].name);
  }

  findElement(selector) {
    return this.root.querySelector(selector);
  }

  bindListEvents() {
    const input = selectTextOnFocus(this.findElement(".selection .relabelling input"));
    const actions = {
      keep: "keep",
      accept: "accept",
      drop: "drop",
      relabel: "relabel",
      withdraw: "undo",
    };
    for (const [name, action] of Object.entries(actions)) {
      this.findElement(`.selection .${name}`).onclick = () => {
        if (action === "relabel" && !input.value) return input.focus();
        this.decideSelection(action, input.value);
      };
    }
    this.findElement(".select-all").onchange = ({ target }) => this.selectAll(target.checked);
    this.findElement("[type=search]").oninput = () => this.renderList();
    this.findElement(".more").onclick = () => this.appendRows(PAGE_SIZE);
    this.findElement(".controls .undo").onclick = () => this.undo();
    this.root.addEventListener("keydown", (event) => {
      const isTyping = event.target.matches("input:not([type=checkbox])");
      const isUnmodified = !(event.ctrlKey || event.metaKey || event.altKey || event.repeat);
      if (!isUnmodified || isTyping) return;
      if (event.key.toLowerCase() === "u") this.undo();
      if (event.key.toLowerCase() === "s") downloadDecisions(this);
    });
    addEventListener("beforeprint", () => this.appendRows(MAX_PRINTED_ITEMS));
    addEventListener("storage", () => {
      this.decisions.reload();
      this.refresh();
    });
  }

  getQueueItems(queue) {
    const { catalog, dataset } = this;
    const createItem = (decision, image) => ({
      image,
      note: "",
      suggested: decision.to,
      neighborRows: [],
    });
    if (queue === DECIDED_QUEUE) {
      return this.decisions.getEffective().map((decision) => {
        const image = catalog.getImage(decision);
        return createItem(decision, { ...image, label: image.source });
      });
    }
    const items = queue.items.map((item) => ({ ...item, image: getThumbnail(dataset, item.row) }));
    if (!queue.batch) return items;
    const itemKeys = new Set(items.map(({ image }) => getKey(image)));
    const members = getBatchMembers(queue).filter((member) => !itemKeys.has(getKey(member)));
    return items.concat(members.map((member) => createItem(member, catalog.getImage(member))));
  }

  openQueue(name) {
    this.queue = this.queues.find((queue) => queue.name === name) ?? this.queue;
    const { advice, batch, total, table } = this.queue;
    const items = batch?.members ?? this.queue.items;
    const truncationNote =
      total > items?.length
        ? [
            ` The page holds the first ${formatNumber(items.length)} of ${formatNumber(total)}; the next report offers more, and `,
            createTableLink(this.dataset.tables[table]),
            " has all.",
          ]
        : [];
    this.findElement(".advice").replaceChildren(advice, ...truncationNote);
    this.findElement("[type=search]").value = "";
    this.renderList();
  }

  // Undecided items come first. The order is then fixed, so that keyboard focus advances.
  renderList() {
    const items = this.getQueueItems(this.queue);
    const query = this.findElement("[type=search]").value;
    const images = items.map((item) => item.image);
    const matches = new Set(filterImages(query, images, this.dataset.classes));
    const isDecided = (item) => Boolean(this.decisions.getDecision(item.image));
    const matchingItems = items.filter((item) => matches.has(item.image));
    this.items = matchingItems
      .filter((item) => !isDecided(item))
      .concat(matchingItems.filter(isDecided));
    this.rows = [];
    this.selected.clear();
    this.isBulkSelection = false;
    this.findElement(".items").replaceChildren();
    this.appendRows(PAGE_SIZE);
  }

  appendRows(rowCount) {
    const nextItems = this.items.slice(this.rows.length, this.rows.length + rowCount);
    const rows = nextItems.map((item) => createItemRow(this.dataset, item, this));
    this.rows.push(...rows);
    this.findElement(".items").append(...rows.map(({ row }) => row));
    this.refresh();
  }

  focusNextRow(row) {
    if (!row.nextElementSibling) this.appendRows(PAGE_SIZE);
    (row.nextElementSibling ?? row).focus();
  }

  selectItem(item, isSelected) {
    this.selected[isSelected ? "add" : "delete"](item);
    this.refresh();
  }

  selectAll(isSelected) {
    this.selected = new Set(isSelected ? this.items : []);
    this.isBulkSelection = isSelected;
    this.refresh();
  }

  // Select all does not overwrite existing decisions, except in the Decided queue.
  decideSelection(action, typedLabel) {
    const skipsDecided = this.isBulkSelection && action !== "undo" && this.queue !== DECIDED_QUEUE;
    const items = [...this.selected].filter(
      ({ image }) => !(skipsDecided && this.decisions.getDecision(image)),
    );
    const skippedCount = this.selected.size - items.length;
    if (items.length && !this.applyAction(action, items, typedLabel)) return;
    this.selectAll(false);
    this.findElement(".select-all").focus({ preventScroll: true }); // the pressed button is now disabled
    if (skippedCount)
      this.showMessage(`Already decided and unchanged: ${formatNumber(skippedCount)}.`);
  }

  showMessage(text = "") {
    this.findElement(".message").textContent = `${text} ${getStorageStatus(this.decisions)}`.trim();
  }

  // Returns false if no decision was made, as when the user cancels the creation of a new class.
  applyAction(action, items, typedLabel) {
    const label = typedLabel.trim() || typedLabel;
    const newClassDecisions = this.decisions
      .getAll()
      .filter((decision) => decision.action === "new");
    const isNew = action === "relabel" && !this.dataset.classes.includes(label);
    const isConfirmed = !isNew || newClassDecisions.some((decision) => decision.to === label);
    if (!isConfirmed && !confirm(`There is no class “${label}” yet. Make it a new class?`))
      return false;
    const decisions = items.flatMap(({ image, suggested }) => {
      const to = { accept: suggested, relabel: label, keep: image.label }[action];
      const decision = { id: image.id, hash: image.hash, label: image.source, action, to: "" };
      if (to === undefined) return [decision];
      if (!to) return []; // there is nothing to accept or to keep
      return [
        to === image.source
          ? { ...decision, action: "keep" }
          : { ...decision, action: isNew ? "new" : "relabel", to },
      ];
    });
    if (decisions.length) this.decisions.recordDecisions(decisions);
    this.refresh();
    return decisions.length > 0;
  }

  undo() {
    const [key] = this.decisions.undo();
    this.refresh();
    const row = this.rows.find(({ item }) => getKey(item.image) === key)?.row;
    if (row) row.focus();
    else if (!this.decisions.canUndo) this.rows[0]?.row.focus({ preventScroll: true });
  }

  refresh() {
    const { decisions, items, selected } = this;
    for (const { item, updateRow } of this.rows)
      updateRow(decisions.getDecision(item.image), selected.has(item));
    this.queues.forEach((queue, index) => {
      const total = queue.total ?? decisions.getEffective().length;
      this.tabs[index].textContent = `${queue.name} (${formatNumber(total)})`;
      this.tabs[index].ariaPressed = queue === this.queue;
    });
    const decidedCount = items.filter((item) => decisions.getDecision(item.image)).length;
    Object.assign(this.findElement("progress"), { max: items.length || 1, value: decidedCount });
    this.findElement(".decided-count").textContent =
      `${formatNumber(decidedCount)} of ${formatNumber(items.length)} decided`;
    this.findElement(".controls .undo").disabled = !decisions.canUndo;
    this.findElement(".more").hidden = this.rows.length === items.length;
    this.findElement(".select-all").checked = selected.size > 0 && selected.size === items.length;
    this.findElement(".selection label span").textContent = selected.size
      ? `${formatNumber(selected.size)} selected`
      : `Select all ${formatNumber(items.length)}`;
    for (const button of this.root.querySelectorAll(".selection button"))
      button.disabled = !selected.size;
    this.refreshBatchControls();
    this.showMessage();
  }
}
