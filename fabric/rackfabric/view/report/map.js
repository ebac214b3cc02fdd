// The map of the load, which opens from halls to racks to links. load_map.py describes its data.
if (document.getElementById("map")) {
  const HOLDS_FAULT = 128;
  const DEAD = 255;
  const section = document.getElementById("map");
  const maps = JSON.parse(section.querySelector("script").textContent);
  const slider = section.querySelector("input");
  const choice = section.querySelector("select");
  let data = maps[0];
  let wayFromTop = null; // where to go down to, once the browser has gone back to the top
  let path = []; // the number of the open part at each level

  const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const statesOf = (node) => (node.bytes ??= bytesOf(node.states));
  const loadOf = (state) => (state === DEAD ? 0 : state % HOLDS_FAULT);

  function partsOf(node) {
    if (node.cables !== undefined && !node.parts) {
      const [states, moments] = [bytesOf(node.cableStates), data.moments.length];
      node.parts = data.cableNames[node.cables].map((name, number) => ({
        name,
        leadsTo: data.endNames[node.cableEnds[number]],
        bytes: states.subarray(number * moments, (number + 1) * moments),
      }));
    }
    return node.parts ?? [];
  }

  // Another collective's map may open less deep.
  function nodesOnPath() {
    const nodes = [data.root];
    for (const number of path) {
      const next = partsOf(nodes.at(-1))[number];
      if (!next) break;
      nodes.push(next);
    }
    return nodes;
  }

  function element(tag, className, text) {
    return Object.assign(document.createElement(tag), { className, textContent: text });
  }

  function tile(node, number) {
    const state = statesOf(node)[slider.value];
    const load = loadOf(state);
    const isSlow = node.leadsTo || node.slowAt?.includes(Number(slider.value));
    const damage = state < HOLDS_FAULT ? "" : isSlow ? ", slow" : ", has a fault";
    const own = element(node.leadsTo ? "div" : "button", damage ? "tile damaged" : "tile", node.name);
    own.append(element("b", "", state === DEAD ? "dead" : `${load}%${damage}`));
    own.style.background = `hsl(205 75% ${96 - 0.68 * load}%)`;
    own.style.color = load > 60 ? "white" : "black";
    if (node.leadsTo) own.append(element("small", "", `to ${node.leadsTo}`));
    else {
      own.onclick = () => {
        goDown([number]);
        followReader();
      };
    }
    return own;
  }

  function show() {
    const nodes = nodesOnPath();
    const steps = nodes.map((node, depth) => {
      const step = element("button", "", node.name);
      step.onclick = () => depth < path.length && history.go(depth - path.length);
      return step;
    });
    // Faulty parts come first, or a phone would hide them. They stay there at every moment, so that no tile jumps.
    const parts = partsOf(nodes.at(-1));
    const isEverFaulty = (number) => statesOf(parts[number]).some((state) => state >= HOLDS_FAULT);
    const tiles = [...parts.keys()].sort((a, b) => isEverFaulty(b) - isEverFaulty(a)).map((number) => tile(parts[number], number));
    const nothing = element("p", "note", "To stay quick, the map opens only the damaged and the busiest parts of so large a cluster. See links.csv.");
    section.querySelector("nav").replaceChildren(...steps);
    section.querySelector(".tiles").replaceChildren(...(tiles.length ? tiles : [nothing]));
    section.querySelector("output").textContent = data.moments[slider.value];
  }

  // Each level is an entry in the browser's history, so Back goes up one.
  function goDown(numbers) {
    for (const number of numbers) {
      path = [...path, number];
      history.pushState(path, "");
    }
    show();
  }

  // The tile that had the focus is gone, and a shorter map may have left the screen.
  function followReader() {
    section.querySelector("nav button:last-child").focus({ preventScroll: true });
    const { top } = section.querySelector("nav").getBoundingClientRect();
    if (top < 0 || top > innerHeight / 2) section.querySelector("nav").scrollIntoView();
  }

  // The way to a part that is itself dead or slow, or to the device that has such a link. Null if there is none.
  function wayToFault(node, mustBeNew) {
    const moment = Number(slider.value);
    const isFaulty = (part, at) => statesOf(part)[at] === DEAD || (part.leadsTo ? statesOf(part)[at] >= HOLDS_FAULT : part.slowAt?.includes(at));
    const damaged = [...partsOf(node).entries()].filter(([, part]) => statesOf(part)[moment] >= HOLDS_FAULT);
    for (const [number, part] of damaged) {
      const isEnd = isFaulty(part, moment) || !partsOf(part).length;
      if (isEnd && !(mustBeNew && statesOf(part)[moment - 1] >= HOLDS_FAULT)) return [];
      const rest = wayToFault(part, mustBeNew);
      if (rest) return [number, ...rest];
    }
    return null;
  }

  // Open the map at a fault of this moment, and if possible at one that has just begun.
  function goToFault() {
    const way = wayToFault(data.root, true) ?? wayToFault(data.root, false);
    if (!way || String(way) === String(path)) return show();
    if (!path.length) return goDown(way);
    wayFromTop = way;
    history.go(-path.length);
  }

  function setUpSlider() {
    const loads = [...statesOf(data.root)].map(loadOf);
    slider.max = data.moments.length - 1;
    slider.value = data.faults[0]?.moment ?? loads.indexOf(Math.max(...loads));
    slider.parentElement.hidden = data.moments.length === 1;
    section.querySelector("datalist").replaceChildren(...data.faults.map(({ moment }) => new Option("", moment)));
    const jumps = data.faults.map(({ moment, words }) => {
      const jump = element("button", "", words);
      jump.onclick = () => {
        slider.value = moment;
        goToFault();
      };
      return jump;
    });
    section.querySelector(".faults").replaceChildren(...jumps);
  }

  slider.oninput = show;
  if (choice) {
    choice.onchange = () => {
      data = maps[choice.selectedIndex];
      setUpSlider();
      goToFault();
    };
  }
  history.scrollRestoration = "manual";
  addEventListener("popstate", ({ state }) => {
    path = state ?? [];
    goDown(wayFromTop ?? []);
    if (!wayFromTop) followReader();
    wayFromTop = null;
  });
  setUpSlider();
  if (history.state) {
    path = history.state; // The page was loaded again.
    show();
  } else {
    history.replaceState(path, "");
    goToFault();
  }
}
