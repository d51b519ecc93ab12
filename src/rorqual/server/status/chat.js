// The chat box.

let messages = [];
let running = null; // The controller that stops the turn under way.

function setRunning(turn) {
  running = turn;
  byId("send").hidden = Boolean(turn);
  byId("stop").hidden = !turn;
}

// The choice is left alone while the names stay, so that an open list does not close.
function offerModels(models, preferred) {
  const choice = byId("choice"), chosen = choice.value;
  const names = models.filter((each) => each.kind === "generate").map((each) => each.name);
  if (names.join("\n") !== [...choice.options].map((each) => each.value).join("\n")) {
    choice.replaceChildren(...names.map((name) => new Option(name, name)));
    choice.value = [chosen, preferred].find((name) => names.includes(name)) ?? names[0];
  }
  choice.hidden = names.length < 2;
}

function restartChat() {
  running?.abort();
  setRunning(null);
  messages = [];
  byId("turns").replaceChildren();
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("the reply ended early");
}

// Reasoning is shown in a box of its own, which folds away when the answer begins.
function replyView() {
  const thought = element("i"), said = element("span"), note = element("small");
  const reasoning = element("details", element("summary", "Reasoning"), thought);
  Object.assign(reasoning, { hidden: true, open: true });
  const add = (delta) => {
    if (delta.reasoning_content) reasoning.hidden = false;
    if (delta.content && !said.textContent) reasoning.open = false;
    thought.append(delta.reasoning_content ?? "");
    said.append(delta.content ?? "");
  };
  const message = () => ({
    role: "assistant",
    content: said.textContent,
    ...(thought.textContent && { reasoning_content: thought.textContent }),
  });
  return { root: element("div", reasoning, said, note), note, add, message };
}

// The log follows what is added, unless the reader has scrolled back.
function following(change) {
  const turns = byId("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 24;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

async function takeTurn(content) {
  const history = messages, asked = { role: "user", content }, reply = replyView();
  const turns = byId("turns"), turn = new AbortController(), sent = performance.now();
  const model = byId("choice").value, author = byId("choice").hidden ? "" : `${model}: `;
  const noting = (text, className = "") =>
    following(() => Object.assign(reply.note, { textContent: text, className }));
  turns.append(Object.assign(element("div", content), { className: "user" }), reply.root);
  turns.scrollTop = turns.scrollHeight;
  setRunning(turn);
  let wait, ending = "";
  try {
    const body = JSON.stringify({
      model,
      messages: [...history, asked],
      stream: true,
      stream_options: { include_usage: true },
    });
    const options = { method: "POST", body, signal: turn.signal };
    for await (const chunk of chunksOf(await call("v1/chat/completions", options))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const { delta = {}, finish_reason: finish } = chunk.choices[0] ?? {};
      if (delta.content || delta.reasoning_content) wait ??= (performance.now() - sent) / 1000;
      if (finish === "length") ending = "; the context is full";
      following(() => reply.add(delta));
      if (chunk.usage) {
        const { prompt_tokens: prompt, prompt_tokens_details: details } = chunk.usage;
        const cached = `${count(details.cached_tokens)} of ${count(prompt)} prompt tokens cached`;
        noting(`${author}${cached}; first token in ${duration(wait)}${ending}`);
      }
    }
    history.push(asked, reply.message());
  } catch (error) {
    if (!turn.signal.aborted) noting(error.message, "fault");
    else noting("stopped");
    // What was said before a stop stays in the conversation, as it does on the page.
    if (turn.signal.aborted && reply.message().content) history.push(asked, reply.message());
  }
  if (running === turn) setRunning(null);
}

byId("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !byId("message").value.trim()) return;
  takeTurn(byId("message").value);
  byId("message").value = "";
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("chat").requestSubmit();
});
byId("stop").addEventListener("click", () => {
  running?.abort();
  byId("message").focus();
});
byId("restart").addEventListener("click", restartChat);
