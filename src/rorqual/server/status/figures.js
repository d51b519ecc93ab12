// The figures, and the key that they may need.

const PAUSE_MS = 1000, TIMEOUT_MS = 10000, POINTS = 120, SMOOTHED = 3;
const CAUSES = {
  timestamp: "a date or time differs",
  id: "an id or counter differs",
  edited_history: "history was edited",
  changed_tools: "tools changed",
  changed_settings: "settings changed",
  template: "the template rewrote it",
  expired: "it had expired",
  evicted: "it was evicted",
};
let viewing;

function showRates(samples, { now, tokens }) {
  if (tokens.requests < samples.at(-1)?.requests) samples.length = 0; // The server has restarted.
  samples.push({ now, ...tokens });
  samples.splice(0, samples.length - POINTS);
  for (const kind of ["hit", "miss", "output"]) {
    const rates = samples.map((sample, at) => {
      const earlier = samples[Math.max(at - SMOOTHED, 0)];
      return Math.max((sample[kind] - earlier[kind]) / (sample.now - earlier.now) || 0, 0);
    });
    const most = Math.max(...rates, 1), step = (POINTS - 1) / Math.max(rates.length - 1, 1);
    const points = rates.map((rate, at) => `${at * step},${30 - (30 * rate) / most}`);
    byId(`rate-${kind}`).querySelector("polyline").setAttribute("points", points.join(" "));
    show(byId(`rate-${kind}`).querySelector("b"), compact.format(rates.at(-1)));
  }
}

const span = (className, text) => Object.assign(element("span", text), { className });

// A table's column of models, which a server of one model does without.
const modelColumn = ({ model }) => ({
  head: model ? [] : ["Model"],
  cell: (name) => (model ? [] : [span("name", name)]),
});

function showOwn({ tenant, tokens, saved, requests, misses, ...status }) {
  const { head, cell } = modelColumn(status);
  show(byId("own"), tenant ? `Requests of ${tenant}` : "Requests");
  const prompt = tokens.hit + tokens.miss;
  tile("hit-rate", percent(tokens.hit, prompt), `${count(tokens.hit)} of ${count(prompt)} prompt tokens`);
  tile("time-saved", duration(saved.seconds), "at the best prefill speed seen");
  const money = saved.money >= 1 ? saved.money.toFixed(2) : digits(saved.money);
  tile(
    "money-saved",
    saved.currency === "USD" ? `$${money}` : `${money} ${saved.currency ?? ""}`,
    saved.own_prices ? "at this server's prices" : "at DeepSeek-V4.1's prices",
  );
  for (const name of ["first", "per"]) {
    const { p50, p99 } = status[`${name}_token_seconds`];
    tile(`${name}-token`, duration(p50), `median; p99 ${duration(p99)}`);
  }
  table(
    "requests",
    ["Ended", "Id", ...head, "Prompt", "Cached", "Output", "First token"],
    requests.map((each) => [
      clock(each.at),
      each.id.slice(0, 8),
      ...cell(each.model),
      ...[each.hit + each.miss, each.hit, each.output].map(count),
      each.failure ?? duration(each.first_token),
    ]),
    "None yet.",
  );
  table(
    "misses",
    ["Ended", ...head, "Cause", "Where", "Lost"],
    misses.map((each) => [
      clock(each.at),
      ...cell(each.model),
      CAUSES[each.cause] ?? each.cause,
      each.where || `token ${count(each.token)}`,
      count(each.lost_tokens),
    ]),
    "No request has lost tokens that were computed before.",
  );
}

function showModels({ model, models, default_model: preferred }) {
  offerModels(models, preferred);
  byId("main").classList.toggle("several", !model);
  byId("of-models").hidden = Boolean(model);
  table(
    "models",
    ["Model", "State", "Memory", "Running", "Waiting", "Loads", "Your hit rate"],
    models.map(({ name, state, fault, summary, tokens, service, ...each }) => [
      Object.assign(span("name", name), { title: summary }),
      Object.assign(span(state, state), { title: fault ?? "" }),
      each.memory_bytes ? bytes(each.memory_bytes) : null,
      ...[service.running, service.waiting, each.loads].map(count),
      percent(tokens.hit, tokens.hit + tokens.miss),
    ]),
    "This key may use none of them.",
  );
}

function showService({ service, models, hit_rate_by_tier: rates, running, ...status }) {
  const { head, cell } = modelColumn(status);
  tile("running", count(service.running), `yours, waiting ones too: ${count(running)}`);
  tile("waiting", count(service.waiting), `preemptions so far: ${count(service.preemptions)}`);
  const { kv_bytes_active: active, kv_bytes_cached: cached, kv_bytes_capacity: room } = service;
  tile("memory", percent(active + cached, room), `of ${bytes(room)}; ${bytes(active)} in use`);
  const drafts = service.drafts.filter((each) => each.verified);
  const sum = (field) => drafts.reduce((total, each) => total + each[field], 0);
  const sources = drafts.map((each) => `${each.source} ${count(each.accepted)} of ${count(each.verified)}`);
  tile("drafts", percent(sum("accepted"), sum("verified")), sources.join(", ") || "none verified yet");
  table(
    "tiers",
    ["Tier", "Hit rate", "Holds", "Read", "Faults"],
    service.tiers.map((tier) => [
      tier.name,
      percent(rates[tier.name]),
      ...[tier.stored_bytes, tier.read_bytes].map(bytes),
      Object.entries(tier.faults).map(([kind, times]) => `${kind} ${times}`).join(", ") || null,
    ]),
    "There is no tier.",
  );
  const alone = { ...service, name: "this process", role: "all", state: "ready" };
  const workers = models.flatMap((model) => model.service.workers.map((each) => ({ ...each, model: model.name })));
  table(
    "workers",
    ["Worker", ...(workers.length ? head : []), "Role", "State", "Running", "Waiting", "KV in use"],
    (workers.length ? workers : [alone]).map((each) => [
      each.name,
      ...(workers.length ? cell(each.model) : []),
      each.role,
      each.state,
      ...[each.running, each.waiting].map(count),
      percent(each.kv_bytes_active, each.kv_bytes_capacity),
    ]),
  );
}

function showState(text, isFault) {
  byId("state").classList.toggle("fault", isFault);
  show(byId("state"), text);
}

async function refresh(own) {
  const status = await (await call("status", { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
  if (own !== viewing) return;
  show(byId("model"), status.model || `${status.models.length} model${status.models.length === 1 ? "" : "s"}`);
  show(byId("summary"), status.summary);
  showRates(own.samples, status);
  showOwn(status);
  showModels(status);
  showService(status);
  showState("live", false);
  byId("main").hidden = false;
  byId("forget").hidden = !status.tenant;
}

// Nothing of one key's is left for the next.
function useKey(key) {
  sessionStorage.setItem("key", key);
  viewing = { samples: [] };
  restartChat();
  for (const id of ["main", "forget", "login"]) byId(id).hidden = true;
  for (const id of ["requests", "misses", "models", "choice", "own", "model", "summary"]) show(byId(id), "");
  return viewing;
}

function askForKey(complaint) {
  useKey("");
  showState(complaint, true);
  byId("login").hidden = false;
  byId("key").focus();
}

async function poll(key) {
  for (const own = useKey(key); own === viewing; ) {
    try {
      if (!document.hidden) await refresh(own);
    } catch (error) {
      if (own !== viewing) return;
      if (error.status === 401) return askForKey(key && error.message);
      showState(error.status ? error.message : "no answer from the server", true);
    }
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (/^[!-~]+$/.test(key)) poll(key);
  else askForKey("an API key is ASCII without spaces");
});
byId("forget").addEventListener("click", () => askForKey(""));
poll(sessionStorage.getItem("key") ?? "");
