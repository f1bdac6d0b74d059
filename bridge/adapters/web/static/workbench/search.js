// The Search panel, and the search box that the finding editor also uses.

import { getJson } from "../connection.js";
import { h, renderTime, setChildren } from "../dom.js";
import { jumpToEntry } from "../navigation.js";
import { renderButton } from "../operations.js";
import { registerPanel } from "../panels.js";
import { onReset } from "../store.js";
import { loadInto } from "./shared.js";

const TYPING_DELAY_MS = 150;

/** Returns `{input, results, search}`. With `stepsOnly`, an empty query lists the latest steps. */
export function createSearchBox({ label, stepsOnly = false, onSelect }) {
  const input = h("input", { type: "search", ariaLabel: label, placeholder: label, maxLength: 200 });
  const results = h("div.hits");
  let timer;

  function renderHit(hit) {
    const [prefix, match, suffix] = hit.excerpt;
    const heading = h("span.hit-title", renderTime(hit.at), hit.task && h("b", `#${hit.task}`), h("span", hit.title));
    return renderButton([heading, h("code", prefix, match && h("mark", match), suffix)], () => onSelect(hit), ".hit");
  }

  function loadPage(element, query) {
    loadInto(element, getJson("search", query), ({ hits, next_before: before }) => {
      const nextPage = h("div");
      setChildren(nextPage, before && renderButton("Show older", () => loadPage(nextPage, { ...query, before })));
      return hits.length ? [hits.map(renderHit), nextPage] : h("p.muted", { role: "status" }, "Nothing matches.");
    });
  }

  function search() {
    const text = input.value.trim();
    if (text || stepsOnly) return loadPage(results, { q: text, steps: stepsOnly });
    loadInto(results, Promise.resolve(), () => h("p.muted", "Search chat, tasks, commands, outputs and findings."));
  }

  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(search, TYPING_DELAY_MS);
  };
  input.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    search();
  };
  return { input, results, search };
}

const box = createSearchBox({ label: "Search the history", onSelect: (hit) => jumpToEntry(hit, hit.excerpt[1]) });
const panel = registerPanel({ id: "search", label: "Search", order: 50, onShow: box.search });
setChildren(panel.element, h("div.toolbar", box.input), box.results);
onReset(box.search);
