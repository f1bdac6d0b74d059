// The tabs beside the chat. At phone width the chat is a tab too.

import { $, h, setChildren } from "./dom.js";
import { onStatus, store } from "./store.js";

const tabList = $("#tabs");
const phoneQuery = matchMedia("(max-width: 820px)");
const panels = new Map();
// The panel beside the chat, and the only visible one at phone width.
let [desktopId, phoneId] = ["terminal", "chat"];

/**
 * Adds a tab, and returns its `{element, isVisible, setBadge(text)}`. Tabs are sorted by `order`.
 * `onShow()` runs each time the panel becomes visible. `isAllowed(store)` hides the tab when false.
 */
export function registerPanel({ id, label, order, onShow, isAllowed = () => true, element }) {
  element ??= $("main").appendChild(h("section.panel", { id: `${id}-panel`, tabIndex: 0 }));
  const badge = h("span.tab-badge");
  const tab = h("button", { id: `${id}-tab`, role: "tab", onclick: () => showPanel(id) }, label, badge);
  tab.setAttribute("aria-controls", element.id);
  const setBadge = (text) => setChildren(badge, text ? String(text) : "");
  const panel = { id, label, order, onShow, isAllowed, element, tab, isVisible: false, setBadge };
  panels.set(id, panel);
  setChildren(tabList, [...panels.values()].sort((a, b) => a.order - b.order).map(({ tab }) => tab));
  updatePanels();
  return panel;
}

export function showPanel(id) {
  phoneId = id;
  if (id !== "chat") desktopId = id;
  updatePanels();
  panels.get(id).tab.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function updatePanels() {
  const isPhone = phoneQuery.matches;
  const isAllowed = (id) => !store.status || panels.get(id)?.isAllowed(store);
  if (!isAllowed(desktopId)) desktopId = "terminal";
  if (!isAllowed(phoneId)) phoneId = "chat";
  const selectedId = isPhone ? phoneId : desktopId;
  document.body.dataset.view = selectedId;
  for (const panel of panels.values()) {
    const { id, tab, element, isVisible: wasVisible } = panel;
    const isPermanent = id === "chat" && !isPhone;
    panel.isVisible = id === selectedId || isPermanent;
    Object.assign(element, {
      hidden: !panel.isVisible,
      role: isPermanent ? "region" : "tabpanel",
      ariaLabel: panel.label,
    });
    Object.assign(tab, {
      hidden: isPermanent || !isAllowed(id),
      ariaSelected: id === selectedId,
      tabIndex: id === selectedId ? 0 : -1,
    });
    if (panel.isVisible && !wasVisible) panel.onShow?.();
  }
}

/** Arrow keys, Home and End select a tab of `list`. */
export function enableTabKeys(list) {
  list.addEventListener("keydown", (event) => {
    const tabs = [...list.querySelectorAll("[role=tab]:not([hidden])")];
    const index = tabs.indexOf(event.target);
    const nextIndex = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (nextIndex === undefined) return;
    event.preventDefault();
    tabs.at(nextIndex).focus();
    tabs.at(nextIndex).click();
  });
}

enableTabKeys(tabList);
phoneQuery.onchange = updatePanels;
onStatus(updatePanels);
registerPanel({ id: "chat", label: "Chat", order: 0, element: $("#chat") });
