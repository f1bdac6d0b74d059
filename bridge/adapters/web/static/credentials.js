// The member's token. It is not a cookie, which the browser would send to every port of this host.

// The address names the member, so that a bookmark keeps its identity when a browser holds several.
const getStorageKey = (identity) => `token:${location.pathname}:${identity}`;
const getIdentity = () => new URLSearchParams(location.search).get("member") ?? "";

// Session storage keeps a link's token through a reload that precedes the first connection.
if (location.hash.length > 1) sessionStorage.token = location.hash.slice(1);
history.replaceState(null, "", location.pathname + location.search);
addEventListener("hashchange", () => location.reload());

export const token = sessionStorage.token ?? localStorage.getItem(getStorageKey(getIdentity())) ?? "";

/** Stores the token that the server accepted, for this member's address and for the bare one. */
export function rememberToken(roomName, member) {
  const identity = `${roomName}-${member.id.split(":").at(-1)}`;
  for (const key of [identity, ""]) localStorage.setItem(getStorageKey(key), token);
  sessionStorage.removeItem("token");
  history.replaceState(null, "", `?${new URLSearchParams({ member: identity })}`);
}

export function forgetToken(staleToken = token) {
  sessionStorage.removeItem("token");
  for (const [key, value] of Object.entries(localStorage)) if (value === staleToken) localStorage.removeItem(key);
}

export function signOut() {
  // Another tab may have stored a newer link of the same member.
  forgetToken(localStorage.getItem(getStorageKey(getIdentity())));
  forgetToken();
  sessionStorage.clear();
  location.reload();
}

// Signing out in one tab signs out the member's other tabs.
addEventListener("storage", ({ key, newValue }) => {
  if (key === getStorageKey(getIdentity()) && newValue === null) location.reload();
});
