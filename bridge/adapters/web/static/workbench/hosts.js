// Renders the table of hosts and services.

import { h } from "../dom.js";
import { getRelativePath, renderInBatches } from "./shared.js";

function renderRow({ host, service, isFirst }) {
  const name = isFirst && [h("code", host.address), host.hostnames.map((hostname) => h("div.muted", hostname))];
  if (!service) return h("tr", h("td", name), h("td.muted", { colSpan: 3 }, "No open port was found."));
  const port = [h("code.port", `${service.port}/${service.protocol}`), service.state !== "open" && ` ${service.state}`];
  return h("tr", [name, port, service.name, service.version].map((cell) => h("td", cell)));
}

export function renderHostTable({ hosts, sources, warnings }) {
  const rows = hosts.flatMap((host) =>
    (host.services.length ? host.services : [null]).map((service, index) => ({ host, service, isFirst: !index }))
  );
  const head = h("thead", h("tr", ["Host", "Port", "Service", "Version"].map((label) => h("th", label))));
  const body = h("tbody");
  return [
    rows.length && [h("table", head, body), renderInBatches(body, rows, renderRow)],
    sources.length
      ? h("p.muted", `From ${sources.map(getRelativePath).join(", ")}`)
      : h("p.muted", "Save a scan in the workspace, as in ", h("code", "nmap -sV -oX scan.xml HOST"), "."),
    warnings.map((warning) => h("p.load-error", warning)),
  ];
}
