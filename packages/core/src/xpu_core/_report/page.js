// Fills in a kernel's source view when it is first opened. All of a report's text goes in through textContent.
"use strict";

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
}

function centre(element) {
  const pane = element?.closest(".pane");
  if (pane) pane.scrollTop += element.getBoundingClientRect().top - pane.getBoundingClientRect().top - 80;
}

async function fill(view) {
  const { columns, lines, listing } = JSON.parse(view.dataset.view);
  const panes = add(view, "div", "", "panes");
  const table = add(add(panes, "div", "", "pane source"), "table");
  const code = add(panes, "div", "", "pane code");
  const head = add(table, "tr");
  for (const title of ["Line", "Source", "Heat", ...columns]) add(head, "th", title, title === "Source" ? "text" : "");

  const instructions = lines.map(() => []);
  const select = (index) => {
    for (const old of view.querySelectorAll(".selected")) old.classList.remove("selected");
    for (const element of [rows[index], ...instructions[index]]) element.classList.add("selected");
  };
  const rows = lines.map((line, index) => {
    const row = add(table, "tr", "", line.findings ? "found" : "");
    row.title = line.title;
    add(row, "td", line.number, line.loop ? "loop" : "");
    add(row, "td", line.source, "text");
    add(add(row, "td"), "i", "", "heat").style.width = `${line.heat * 3}rem`;
    for (const cell of line.cells) add(row, "td", cell);
    row.onclick = () => (select(index), centre(instructions[index][0]));
    return row;
  });
  for (const text of listing ? (await unpack(listing)).split("\n") : []) {
    const [index, offset, loop, instruction] = text.split("\t");
    const element = add(code, "div", `${offset.padStart(6)}  ${instruction}`, loop ? "loop" : "");
    element.onclick = () => (select(index), centre(rows[index]));
    instructions[index].push(element);
  }
}

function fillIfOpen(view) {
  if (view.open && view.children.length === 1) fill(view);
}

for (const view of document.querySelectorAll("details.profile")) {
  view.ontoggle = () => fillIfOpen(view);
  fillIfOpen(view);
}
onhashchange = () => document.getElementById(location.hash.slice(1))?.querySelector("details")?.setAttribute("open", "");
onhashchange();
