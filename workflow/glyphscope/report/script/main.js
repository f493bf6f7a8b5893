import { setUpCommands } from "./commands.js";
import { setUpGalleries } from "./galleries.js";
import { Review } from "./review.js";

const datasets = [...document.querySelectorAll("script.dataset")].map((script) =>
  JSON.parse(script.textContent),
);
setUpGalleries(datasets);
setUpCommands();

for (const root of document.querySelectorAll(".review")) {
  const review = new Review(root, datasets[root.dataset.datasetIndex]);
  for (const link of document.querySelectorAll(`[data-queue][href="#${root.id}"]`)) {
    link.onclick = (event) => {
      event.preventDefault();
      review.openQueue(link.dataset.queue);
      root.scrollIntoView();
      root.querySelector(".items > li")?.focus({ preventScroll: true });
    };
  }
}

// A figure fits the screen, which on a phone makes its text small, so a tap enlarges it.
for (const figure of document.querySelectorAll(".chart")) {
  figure.querySelector("img").onclick = () => figure.classList.toggle("enlarged");
}

const menu = document.querySelector(".menu");
menu.querySelector("nav").onclick = () => menu.removeAttribute("open");
