// Starts the console: the login, or else the page that the address names.

import { render } from "preact";
import { token } from "./api.js";
import { html } from "./html.js";
import { Cluster } from "./pages/cluster.js";
import { Connection, Connections } from "./pages/connections.js";
import { Consumers } from "./pages/consumers.js";
import { Definitions } from "./pages/definitions.js";
import { Exchange } from "./pages/exchange.js";
import { Exchanges } from "./pages/exchanges.js";
import { Login } from "./pages/login.js";
import { Overview } from "./pages/overview.js";
import { Policies } from "./pages/policies.js";
import { Publishers } from "./pages/publishers.js";
import { Queue } from "./pages/queue.js";
import { Queues } from "./pages/queues.js";
import { Topology } from "./pages/topology.js";
import { User, Users } from "./pages/users.js";
import { Vhost, Vhosts } from "./pages/vhosts.js";
import { Empty } from "./parts/basics.js";
import { Shell } from "./parts/shell.js";
import { route } from "./route.js";
import { useStore } from "./store.js";

/** By the first part of the address, and the number of names after it. */
const PAGES = new Map(
  Object.entries({
    "/0": Overview,
    "queues/0": Queues,
    "queues/2": Queue,
    "exchanges/0": Exchanges,
    "exchanges/2": Exchange,
    "topology/0": Topology,
    "connections/0": Connections,
    "connections/1": Connection,
    "consumers/0": Consumers,
    "publishers/0": Publishers,
    "vhosts/0": Vhosts,
    "vhosts/1": Vhost,
    "users/0": Users,
    "users/1": User,
    "policies/0": Policies,
    "definitions/0": Definitions,
    "cluster/0": Cluster,
  }),
);

const Unknown = () => html`
  <${Empty} icon="search" title="There is no such page"><a href="#/">Go to the overview</a><//>`;

function Console() {
  const session = useStore(token);
  const { base, parts } = useStore(route);
  if (!session) return html`<${Login} />`;
  const [section, ...names] = parts;
  const Page = PAGES.get(`${section}/${names.length}`) ?? Unknown;
  return html`
    <${Shell} key=${session}>
      <${Page} key=${base} vhost=${names.at(-2)} name=${names.at(-1)} />
    <//>`;
}

render(html`<${Console} />`, document.body);
