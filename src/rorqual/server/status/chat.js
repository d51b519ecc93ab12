// The chat box.

const MOST_TOKENS = 1024;
let conversation;

function restartChat() {
  conversation?.stop.abort();
  conversation = { messages: [], stop: new AbortController() };
  byId("turns").replaceChildren();
  byId("send").disabled = false;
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

async function takeTurn(content) {
  const own = conversation, turns = byId("turns"), asked = { role: "user", content };
  const thought = element("i"), said = element("span"), note = element("small");
  const question = Object.assign(element("div", content), { className: "user" });
  turns.append(question, element("div", thought, said, note));
  byId("send").disabled = true;
  const sent = performance.now();
  let wait;
  try {
    const body = JSON.stringify({
      messages: [...own.messages, asked],
      max_tokens: MOST_TOKENS,
      stream: true,
      stream_options: { include_usage: true },
    });
    const options = { method: "POST", body, signal: own.stop.signal };
    for await (const chunk of chunksOf(await call("v1/chat/completions", options))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const delta = chunk.choices[0]?.delta ?? {};
      if (delta.content || delta.reasoning_content) wait ??= (performance.now() - sent) / 1000;
      thought.append(delta.reasoning_content ?? "");
      said.append(delta.content ?? "");
      if (chunk.usage) {
        const { prompt_tokens: prompt, prompt_tokens_details: details } = chunk.usage;
        const cached = `${count(details.cached_tokens)} of ${count(prompt)} prompt tokens cached`;
        note.textContent = `${cached}; first token in ${duration(wait)}`;
      }
      turns.scrollTop = turns.scrollHeight;
    }
    const reasoning = thought.textContent && { reasoning_content: thought.textContent };
    own.messages.push(asked, { role: "assistant", content: said.textContent, ...reasoning });
  } catch (error) {
    Object.assign(note, { className: "fault", textContent: error.message });
    turns.scrollTop = turns.scrollHeight;
  }
  if (own === conversation) byId("send").disabled = false;
}

byId("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  takeTurn(byId("message").value);
  byId("message").value = "";
});
byId("restart").addEventListener("click", restartChat);
