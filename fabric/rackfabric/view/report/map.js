// The map of the load, which opens from halls to racks to links. load_map.py describes its data.
if (document.getElementById("map")) {
  const DAMAGED = 128;
  const DEAD = 255;
  const section = document.getElementById("map");
  const data = JSON.parse(section.querySelector("script").textContent);
  const slider = section.querySelector("input");
  const moments = data.moments.length;
  let path = [data.root];

  const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

  function partsOf(node) {
    if (node.cables !== undefined && !node.parts) {
      const states = bytesOf(node.cableStates);
      node.parts = data.cableNames[node.cables].map((name, number) => ({
        name,
        isLink: true,
        bytes: states.subarray(number * moments, (number + 1) * moments),
      }));
    }
    return node.parts ?? [];
  }

  function element(tag, className, text) {
    return Object.assign(document.createElement(tag), { className, textContent: text });
  }

  function tile(node) {
    const state = (node.bytes ??= bytesOf(node.states))[slider.value];
    const load = state === DEAD ? 0 : state % DAMAGED;
    const damage = state < DAMAGED ? "" : node.isLink ? ", slow" : ", has a fault";
    const own = element(node.isLink ? "div" : "button", damage ? "tile damaged" : "tile", node.name);
    own.append(element("b", "", state === DEAD ? "dead" : `${load}%${damage}`));
    own.style.background = `hsl(205 75% ${96 - 0.68 * load}%)`;
    own.style.color = load > 60 ? "white" : "black";
    if (!node.isLink) own.onclick = () => show([...path, node]);
    return own;
  }

  function show(newPath) {
    path = newPath;
    const steps = path.map((node, depth) => {
      const step = element("button", "", node.name);
      step.onclick = () => show(path.slice(0, depth + 1));
      return step;
    });
    const tiles = partsOf(path.at(-1)).map(tile);
    const nothing = element("p", "note", "To stay quick, the map opens only the damaged and the busiest parts of so large a cluster. See links.csv.");
    section.querySelector("nav").replaceChildren(...steps);
    section.querySelector(".tiles").replaceChildren(...(tiles.length ? tiles : [nothing]));
    section.querySelector("output").textContent = data.moments[slider.value];
  }

  slider.max = moments - 1;
  const loads = [...bytesOf(data.root.states)].map((state) => state % DAMAGED);
  slider.value = loads.indexOf(Math.max(...loads));
  slider.parentElement.hidden = moments === 1;
  slider.oninput = () => show(path);
  show(path);
}
