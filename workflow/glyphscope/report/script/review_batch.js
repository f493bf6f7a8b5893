// The controls that decide all images of a batch queue at once.
import { formatNumber } from "./dom.js";

const BATCH_ACTIONS = { accept: "accept", keep: "keep", withdraw: "undo" };

// Returns the function that refreshes the controls.
export function setUpBatchControls(review) {
  const buttons = Object.entries(BATCH_ACTIONS).map(([name, action]) => {
    const button = review.findElement(`.batch .${name}`);
    button.onclick = () => {
      review.decisions.recordBatchDecision(review.queue, action);
      review.refresh();
    };
    return [button, action];
  });
  return () => {
    const { queue, decisions } = review;
    review.findElement(".batch").hidden = !queue.batch;
    if (!queue.batch) return;
    const chosenAction = decisions.getBatchAction(queue);
    for (const [button, action] of buttons) {
      if (action !== "undo") button.ariaPressed = action === chosenAction;
    }
    review.findElement(".batch p").textContent =
      `One decision for all ${formatNumber(queue.batch.members.length)} images. Those that you decide singly, before or after, keep their own.`;
  };
}
