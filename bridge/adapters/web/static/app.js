// The entry point: loads the page's parts, connects to the room and dispatches the server's frames.

import "./composer.js";
import "./header.js";
import "./notifications.js";
import "./preferences.js";
import "./room-panel.js";
import "./task-bar.js";
import "./terminal-panel.js";
import "./welcome.js";
import "./workbench/index.js";
import { connect, reconnect } from "./connection.js";
import { forgetToken, rememberToken, token } from "./credentials.js";
import { $, h, setChildren } from "./dom.js";
import * as feed from "./feed.js";
import { publish, updateStore } from "./store.js";
import { resetScreen, watchScreen, writeOutput } from "./terminal.js";

/** Discards everything that may contain a redacted text, and loads it again. */
function reloadRoom() {
  feed.setPage({ entries: [], tasks: {} });
  resetScreen();
  reconnect();
}

connect({
  frames: {
    welcome({ member, commands, status, page, outputs, approval_views: approvalViews }) {
      rememberToken(status.room, member);
      updateStore({ member, commands, status, approvalViews, isOnline: true });
      watchScreen();
      if (page) {
        feed.setPage(page);
        publish("reset");
      }
      feed.setLiveOutputs(outputs);
    },
    changed: ({ status, approval_views: approvalViews }) => updateStore({ status, approvalViews }),
    happened({ entry }) {
      if (entry.event.type === "redacted") return reloadRoom();
      feed.addEntry(entry);
      if (entry.seq) publish("entry", entry);
    },
    refusal: ({ text }) => feed.showReply(text, true),
  },
  getLastSeq: feed.getLastSeq,
  onScreenOutput: writeOutput,
  onDisconnect() {
    $("#offline").hidden = false;
    updateStore({ isOnline: false });
  },
  onUnauthorized(reason) {
    const instruction = "Open the link that codriver printed, or the one that its owner sent you.";
    setChildren($("#unauthorized p"), token ? reason : instruction);
    forgetToken();
    $("#unauthorized").hidden = false;
    document.body = h("body", $("#unauthorized"));
  },
});
