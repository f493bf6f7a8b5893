// One row of the review list, with its buttons and keyboard shortcuts.
import { createElement } from "./dom.js";
import { createCard, formatLabel, formatOrigin, getThumbnail } from "./images.js";

const ACTIONS_BY_KEY = { k: "keep", r: "relabel", d: "drop" };

// Selects all the text of `input` on focus, so that typing replaces it.
export function selectTextOnFocus(input) {
  input.addEventListener("focus", () => input.select());
  input.addEventListener("click", () => input.select());
  return input;
}

function formatOutcome(decision) {
  if (!decision) return "";
  return (
    { keep: "Kept", drop: "Dropped" }[decision.action] ??
    `Relabelled as ${formatLabel(decision.to)}`
  );
}

function createItemCards(dataset, item) {
  const [duplicate, ...neighbors] = [item.duplicateRow, ...item.neighborRows].map((row) =>
    getThumbnail(dataset, row),
  );
  const neighborCards = neighbors.map((image) => createCard(image));
  return [
    item.image.png && createCard(item.image),
    duplicate &&
      Object.assign(createCard(duplicate, "its duplicate", duplicate.id, formatOrigin(duplicate)), {
        className: "card duplicate",
      }),
    neighborCards.length &&
      createElement(
        "span",
        { className: "neighbors", title: "Nearest neighbours" },
        ...neighborCards,
      ),
  ];
}

// `review` has `applyAction`, `selectItem`, `focusNextRow` and `classListId`.
export function createItemRow(dataset, item, review) {
  const input = selectTextOnFocus(
    createElement("input", { value: item.suggested, ariaLabel: "New label" }),
  );
  input.setAttribute("list", review.classListId);
  const checkbox = createElement("input", {
    type: "checkbox",
    ariaLabel: `Select ${item.image.id}`,
  });
  checkbox.onchange = () => review.selectItem(item, checkbox.checked);
  const applyAction = (action) => {
    if (action !== "relabel" || input.value) return review.applyAction(action, [item], input.value);
    input.focus();
    return false;
  };
  const createButton = (action, text) =>
    createElement("button", { className: action, onclick: () => applyAction(action) }, text);
  const buttons = {
    keep: createButton("keep", "Keep"),
    relabel: createButton("relabel", item.image.label ? "Relabel as" : "Label as"),
    drop: createButton("drop", "Drop"),
    undo: createButton("undo", "Reverse"),
  };
  // The Reverse button is hidden after its click, which would reset the focus to the document.
  buttons.undo.addEventListener("click", () => row.focus({ preventScroll: true }));
  buttons.keep.hidden = !item.image.label;
  const state = createElement("b", { className: "state" });
  const details = [
    createElement("code", {}, item.image.id),
    createElement("span", { className: "note" }, formatOrigin(item.image)),
  ];
  const relabelControls = createElement(
    "span",
    { className: "relabelling" },
    buttons.relabel,
    input,
  );
  const row = createElement(
    "li",
    { tabIndex: 0 },
    checkbox,
    ...createItemCards(dataset, item),
    createElement(
      "span",
      { className: "about" },
      createElement("span", {}, item.note),
      ...details,
      state,
    ),
    createElement(
      "span",
      { className: "choices" },
      buttons.keep,
      relabelControls,
      buttons.drop,
      buttons.undo,
    ),
  );

  row.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    const key =
      event.target === input
        ? { Enter: "r", Escape: "escape" }[event.key]
        : event.key.toLowerCase();
    const isMove = key === "arrowdown" || key === "arrowup";
    if (!isMove && !["k", "r", "d", "l", "x", "escape"].includes(key)) return;
    event.preventDefault();
    if (event.repeat && !isMove) return; // ignore auto-repeat for actions
    if (key === "x") checkbox.click();
    else if (key === "l") input.focus();
    else if (key === "escape") row.focus();
    else if (key === "arrowup") (row.previousElementSibling ?? row).focus();
    else if (isMove || applyAction(ACTIONS_BY_KEY[key])) review.focusNextRow(row);
  };

  function updateRow(decision, isSelected) {
    const action = decision?.action === "new" ? "relabel" : decision?.action;
    if (row.dataset.action === "relabel" && action !== "relabel") input.value = item.suggested;
    if (action) row.dataset.action = action;
    else delete row.dataset.action;
    if (action === "relabel" && document.activeElement !== input) input.value = decision.to;
    for (const name of Object.values(ACTIONS_BY_KEY)) buttons[name].ariaPressed = name === action;
    state.textContent = formatOutcome(decision);
    checkbox.checked = isSelected;
  }
  return { row, updateRow, item };
}
