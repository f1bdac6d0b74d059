// The HTTP and WebSocket client for the API in docs/api.md.

import { token } from "./credentials.js";

const CLOSE_UNAUTHORIZED = 4401;
const [MIN_RETRY_MS, MAX_RETRY_MS] = [250, 4000];
const HEARTBEAT_MS = 5000;
const MAX_SILENT_HEARTBEATS = 2;
// Well below the server's maximum frame size.
const KEY_CHUNK_BYTES = 4096;

export const AUTHORIZATION = `Bearer ${token}`;

let handlers;
let socket;
let heartbeatTimer;
let retryMs = MIN_RETRY_MS;

/** Dispatches each JSON frame to `newHandlers.frames[type]`, and reconnects with exponential backoff. */
export function connect(newHandlers) {
  handlers = newHandlers;
  reconnect();
}

export function reconnect() {
  closeSocket();
  socket = new WebSocket(new URL("api/socket", location.href.replace(/^http/, "ws")));
  socket.binaryType = "arraybuffer";
  // Heartbeats are counted, not timed, because a background tab's timers may run once a minute.
  let silentCount = 0;
  heartbeatTimer = setInterval(() => {
    if (silentCount++ < MAX_SILENT_HEARTBEATS) sendFrame({ type: "ping" });
    else handleClose({});
  }, HEARTBEAT_MS);
  socket.onopen = () => sendFrame({ type: "hello", token, after: handlers.getLastSeq() });
  socket.onmessage = ({ data }) => {
    [retryMs, silentCount] = [MIN_RETRY_MS, 0];
    if (data instanceof ArrayBuffer) return handlers.onScreenOutput(new Uint8Array(data));
    const frame = JSON.parse(data);
    handlers.frames[frame.type]?.(frame);
  };
  socket.onclose = handleClose;
}

function handleClose({ code, reason }) {
  closeSocket();
  if (code === CLOSE_UNAUTHORIZED) return handlers.onUnauthorized(reason);
  handlers.onDisconnect();
  setTimeout(reconnect, retryMs);
  retryMs = Math.min(retryMs * 2, MAX_RETRY_MS);
}

function closeSocket() {
  clearInterval(heartbeatTimer);
  if (!socket) return;
  socket.onopen = socket.onmessage = socket.onclose = null;
  socket.close();
}

const sendIfOpen = (data) => socket?.readyState === WebSocket.OPEN && socket.send(data);

export const sendFrame = (frame) => sendIfOpen(JSON.stringify(frame));

/** Sends `bytes` to the watched terminal. */
export function sendKeys(bytes) {
  for (let offset = 0; offset < bytes.length; offset += KEY_CHUNK_BYTES) {
    sendIfOpen(bytes.subarray(offset, offset + KEY_CHUNK_BYTES));
  }
}

export async function sendRequest(method, path, query, body) {
  const url = `api/${path}?${new URLSearchParams(query)}`;
  const response = await fetch(url, { method, headers: { Authorization: AUTHORIZATION }, body }).catch(() => {
    throw new Error("The server cannot be reached. Try again when it is back.");
  });
  if (response.ok) return response;
  // A proxy's error responses are HTML.
  const isPlainText = response.headers.get("Content-Type")?.startsWith("text/plain");
  throw new Error(
    isPlainText ? await response.text() : `The proxy answered ${response.status} ${response.statusText}.`,
  );
}

export const getJson = async (path, query) => (await sendRequest("GET", path, query)).json();
export const postJson = async (path, value) => (await sendRequest("POST", path, {}, JSON.stringify(value))).json();
