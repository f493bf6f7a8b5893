// The dialog that shows a gallery's images, or all images, with their ids and a search box.
import { createElement, createTableLink, formatNumber } from "./dom.js";
import {
  createCard,
  createPair,
  createTile,
  formatLabel,
  formatOrigin,
  groupEntries,
} from "./images.js";
import { filterImages } from "./search.js";

const MAX_CARD_COUNT = 300;

function createEntryCard(entry) {
  const card = createCard(entry, entry.note, entry.id, formatOrigin(entry));
  if (entry.flag) card.querySelector("b").after(createElement("mark", {}, entry.flag));
  return card;
}

function createExampleRow({ label, images }) {
  const source = images[0].isReference ? " in the reference" : "";
  const caption = createElement("figcaption", {}, `Examples of “${formatLabel(label)}”${source}`);
  return createElement("figure", {}, caption, ...images.map(createTile));
}

// Returns the nodes of the sentences that say how many of the matching images are in the page.
function describeCoverage({ entries, total, tables, isPaired }) {
  const [heldCount, totalCount] = [entries.length, total].map((count) =>
    formatNumber(isPaired ? count / 2 : count),
  );
  if (!tables.length) return ["These are examples."];
  const noun = `${isPaired ? "pair" : "image"}${totalCount === "1" ? "" : "s"}`;
  const links = tables.flatMap((table) => [", ", createTableLink(table)]).slice(1);
  const counts = `${heldCount} of ${totalCount} ${noun}`;
  return [`This page holds ${counts}. The full list is in `, ...links, "."];
}

// `view` has a `title`, the `entries` that are in the page, the `total` number of images, the
// `tables` that list them, the `classes` of their datasets, `isPaired` and `examples`.
export function openGallery(view) {
  const dialog = document.querySelector(".gallery");
  const [searchInput, note, cards, closeButton] = ["input", ".note", ".cards", ".close"].map(
    (selector) => dialog.querySelector(selector),
  );
  const groups = groupEntries(view.entries, view.isPaired);
  searchInput.oninput = () => {
    const query = searchInput.value;
    const matches = new Set(query ? filterImages(query, view.entries, view.classes) : view.entries);
    const matchingGroups = groups.filter((group) => group.some((entry) => matches.has(entry)));
    const shownGroups = matchingGroups.slice(0, MAX_CARD_COUNT);
    cards.replaceChildren(...shownGroups.map((group) => createPair(group.map(createEntryCard))));
    const sentences = [
      query && `${formatNumber(matchingGroups.length)} found. `,
      matchingGroups.length > MAX_CARD_COUNT && `The first ${MAX_CARD_COUNT} are shown. `,
      shownGroups.some(([entry]) => !entry.png) && "Some have only their name in the page. ",
    ];
    note.replaceChildren(...sentences.filter(Boolean), ...describeCoverage(view));
    dialog.scrollTop = 0;
  };
  dialog.querySelector("h2").textContent = view.title;
  dialog.querySelector(".examples")?.remove();
  const exampleRows = view.examples.filter(({ images }) => images.length).map(createExampleRow);
  if (exampleRows.length)
    note.before(createElement("div", { className: "examples" }, ...exampleRows));
  cards.classList.toggle("paired", view.isPaired);
  closeButton.onclick = () => dialog.close();
  // On a touch screen, focus in the search box would cover the images with the keyboard.
  closeButton.autofocus = !view.isSearch && matchMedia("(pointer: coarse)").matches;
  searchInput.value = "";
  dialog.showModal();
  searchInput.oninput();
}
