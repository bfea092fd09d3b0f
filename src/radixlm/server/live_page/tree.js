// Draws the radix tree: tokens run to the right, each leaf has a row, and a branch is as thick as it is shared.

import { byId, count, svg } from "./dom.js";

const MARGIN = { left: 12, right: 20, top: 14, bottom: 30 };
const MAX_ROW_HEIGHT = 44;

let shown = { branches: [], num_nodes: 0 };

export function showTree(tree) {
  const isNew = JSON.stringify(tree) !== JSON.stringify(shown);
  shown = tree;
  if (isNew) draw();
}

// The tiers below the tree's own pool, where there are any.
export function showTiers({ host_tokens: host = [0, 0], disk_bytes: disk = [0, 0] }) {
  const gigabytes = (bytes) => (bytes / 1e9).toLocaleString("en", { maximumSignificantDigits: 3 });
  showTier("host", host, `${host[0].toLocaleString("en")} of ${count(host[1], "token")}`);
  showTier("disk", disk, `${gigabytes(disk[0])} of ${gigabytes(disk[1])} GB`);
}

function showTier(id, [used, size], text) {
  byId(id).hidden = !size;
  byId(id).querySelector("meter").value = size && used / size;
  byId(id).querySelector("small").textContent = text;
}

new ResizeObserver(draw).observe(byId("frame"));

function draw() {
  const { width, height } = byId("frame").getBoundingClientRect();
  const { root, nodes } = arrange(shown.branches);
  const part = nodes.length < shown.num_nodes ? `the latest ${nodes.length} of ` : "";
  byId("tree-size").textContent = part + count(shown.num_nodes, "node");
  if (!nodes.length) {
    const note = shown.num_nodes ? "The tree is too deep to draw." : "Nothing is cached.";
    return byId("tree").replaceChildren(svg("text", { x: width / 2, y: height / 2 }, note));
  }

  const longest = Math.max(...nodes.map((node) => node.end));
  const room = height - MARGIN.top - MARGIN.bottom;
  const rowHeight = Math.min(room / root.numLeaves, MAX_ROW_HEIGHT);
  const x = (tokens) => MARGIN.left + (tokens / longest) * (width - MARGIN.left - MARGIN.right);
  const y = (node) => MARGIN.top + room / 2 + (node.row - root.numLeaves / 2) * rowHeight;
  const kind = (node) => (node.numReaders ? "in-use" : "cached");
  const thickness = (node) => Math.min(rowHeight * 0.45, 2.4) * Math.min(node.numLeaves ** 0.4, 4);

  // Those in use come last, and so lie on top.
  const branches = nodes.toSorted((a, b) => a.numReaders - b.numReaders).map((node) => {
    const [from, to] = [x(node.parent.end), x(node.end)];
    const bend = Math.min(to - from, 70);
    const d = `M${from},${y(node.parent)} C${from + bend / 2},${y(node.parent)} ${from + bend / 2},${y(node)} ${from + bend},${y(node)} H${to}`;
    const readers = node.numReaders ? `, read by ${count(node.numReaders, "request")}` : "";
    const title = svg("title", {}, count(node.end - node.parent.end, "token") + readers);
    return svg("path", { d, class: kind(node), "stroke-width": thickness(node) }, title);
  });
  const joints = (rowHeight < 7 ? [] : nodes).map((node) =>
    svg("circle", { cx: x(node.end), cy: y(node), r: thickness(node) / 2 + 1.6, class: kind(node) }),
  );
  byId("tree").replaceChildren(...axis(longest, x, height), ...branches, ...joints);
}

// Branches come depth first, as [parent, tokens, readers].
function arrange(branches) {
  const root = { end: 0, numLeaves: 0, nextRow: 0 };
  const nodes = [];
  for (const [index, numTokens, numReaders] of branches) {
    const parent = nodes[index] ?? root;
    nodes.push({ parent, end: parent.end + numTokens, numReaders, numLeaves: 0 });
  }
  for (const node of nodes.toReversed()) node.parent.numLeaves += node.numLeaves ||= 1;
  root.row = root.numLeaves / 2;
  for (const node of nodes) {
    node.nextRow = node.parent.nextRow;
    node.row = node.nextRow + node.numLeaves / 2;
    node.parent.nextRow += node.numLeaves;
  }
  return { root, nodes };
}

function axis(longest, x, height) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(longest / 6, 1)));
  const step = [1, 2, 5, 10].map((digit) => digit * unit).find((each) => longest / each <= 6);
  return Array.from({ length: Math.floor(longest / step) }, (_, index) => (index + 1) * step).flatMap((tokens) => [
    svg("line", { x1: x(tokens), x2: x(tokens), y1: MARGIN.top, y2: height - MARGIN.bottom + 8 }),
    svg("text", { x: x(tokens), y: height - 6 }, tokens === step ? count(tokens, "token") : tokens.toLocaleString("en")),
  ]);
}
