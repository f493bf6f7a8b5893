// Galleries in the page: preview strips, the filters of listings, and the links to the dialog.
import { openGallery } from "./gallery_dialog.js";
import {
  createCard,
  createPair,
  createTile,
  getAllImages,
  getThumbnail,
  groupEntries,
} from "./images.js";
import { filterLines } from "./search.js";

function getGalleryEntries(dataset, gallery) {
  return gallery.rows.map((row, index) => ({
    ...getThumbnail(dataset, row),
    note: gallery.notes[index],
  }));
}

function createGalleryView(dataset, gallery) {
  return {
    ...gallery,
    entries: getGalleryEntries(dataset, gallery),
    tables: gallery.table ? [dataset.tables[gallery.table]] : [],
    classes: dataset.classes,
    examples: dataset.examples
      .filter(([label]) => gallery.classes.includes(label))
      .sort(([first], [second]) => gallery.classes.indexOf(first) - gallery.classes.indexOf(second))
      .map(([label, rows]) => ({ label, images: rows.map((row) => getThumbnail(dataset, row)) })),
  };
}

function createSearchView(datasets) {
  return {
    title: "Find an image",
    entries: datasets.flatMap((dataset) =>
      getAllImages(dataset).map((image) => ({
        ...image,
        note: datasets.length > 1 && dataset.name,
      })),
    ),
    total: datasets.reduce((sum, dataset) => sum + dataset.inputCount, 0),
    tables: datasets.map(({ name, tables: { labels } }) =>
      datasets.length > 1 ? { ...labels, name: `${labels.name} of ${name}` } : labels,
    ),
    classes: datasets.flatMap((dataset) => dataset.classes),
    examples: [],
    isPaired: false,
    isSearch: true,
  };
}

function fillStrip(strip, dataset) {
  const gallery = dataset.galleries[strip.dataset.strip];
  const entries = getGalleryEntries(dataset, gallery).slice(0, strip.dataset.limit);
  const renderEntry =
    "captions" in strip.dataset ? (entry) => createCard(entry, entry.note) : createTile;
  const groups = groupEntries(entries, gallery.isPaired);
  strip.replaceChildren(...groups.map((group) => createPair(group.map(renderEntry))));
}

function setUpFilter(listing, dataset) {
  const lines = [...listing.querySelectorAll("tbody [data-gallery]")].map((link) => {
    const { classes } = dataset.galleries[link.dataset.gallery];
    const text = link.textContent;
    return { row: link.closest("tr"), text, labels: classes.length ? classes : [text] };
  });
  listing.querySelector("input")?.addEventListener("input", ({ target }) => {
    const matches = new Set(filterLines(target.value, lines));
    for (const line of lines) line.row.hidden = !matches.has(line);
  });
}

export function setUpGalleries(datasets) {
  const getDataset = (node) => datasets[node.closest("[data-dataset-index]").dataset.datasetIndex];
  const strips = document.querySelectorAll("[data-strip]");
  // There may be thousands of strips, so each is filled when it enters the viewport.
  const observer = new IntersectionObserver((intersections) => {
    for (const { target } of intersections.filter((entry) => entry.isIntersecting)) {
      observer.unobserve(target);
      fillStrip(target, getDataset(target));
    }
  });
  for (const strip of strips) {
    if ("captions" in strip.dataset) fillStrip(strip, getDataset(strip));
    else observer.observe(strip);
  }
  addEventListener("beforeprint", () => {
    for (const strip of strips) fillStrip(strip, getDataset(strip));
  });
  for (const listing of document.querySelectorAll(".listing"))
    setUpFilter(listing, getDataset(listing));

  document.querySelector("main").addEventListener("click", ({ target }) => {
    const trigger = target.closest("[data-gallery], [data-strip]");
    if (!trigger) return;
    const dataset = getDataset(trigger);
    const gallery = dataset.galleries[trigger.dataset.gallery ?? trigger.dataset.strip];
    openGallery(createGalleryView(dataset, gallery));
  });
  document.querySelector(".search-all").onclick = () => openGallery(createSearchView(datasets));
}
