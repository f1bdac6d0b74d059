// Preferences in localStorage: the colour theme and the position of the pane divider.

import { $ } from "./dom.js";

const root = document.documentElement;
const divider = $("#divider");

if (localStorage.theme) root.dataset.theme = localStorage.theme;
$("#theme").onclick = () => {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
};

function setSplitPercent(percent) {
  localStorage.split = divider.ariaValueNow = Math.min(Math.max(percent, 20), 70);
  root.style.setProperty("--split", `${localStorage.split}%`);
}

setSplitPercent(Number(localStorage.split) || 43);
divider.onpointerdown = (event) => (event.preventDefault(), divider.setPointerCapture(event.pointerId));
divider.onpointermove = ({ pointerId, clientX }) =>
  divider.hasPointerCapture(pointerId) && setSplitPercent((100 * clientX) / innerWidth);
divider.onkeydown = ({ key }) =>
  setSplitPercent(Number(localStorage.split) + ({ ArrowLeft: -3, ArrowRight: 3 }[key] ?? 0));
