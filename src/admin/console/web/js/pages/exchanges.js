// The list of exchanges.

import { create, exchangePath } from "../api.js";
import { checkName, checkTargets } from "../checks.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { Button, entity, features, Heading } from "../parts/basics.js";
import { ask } from "../parts/dialog.js";
import { Check, Field, TableField } from "../parts/form.js";
import { Listing } from "../parts/listing.js";
import { liveOverview } from "../parts/shell.js";
import { VhostField, vhostColumn } from "../parts/vhosts.js";
import { linkTo } from "../route.js";
import { rateColumn } from "./queues.js";

const USUAL_ARGUMENTS = { "alternate-exchange": "", "x-delayed-type": "direct" };

const askToCreate = () =>
  ask({
    title: "New exchange",
    verb: "Create exchange",
    body: html`
      <${Field} label="Name" name="name" required />
      <div class="fields">
        <${VhostField} />
        <${Field} label="Type" name="type" required options=${liveOverview.value.data?.exchange_types.map((it) => it.name)} />
        <${Check} label="Durable" name="durable" checked />
        <${Check} label="Delete when unused" name="auto_delete" />
        <${Check} label="Internal" name="internal" />
      </div>
      <${TableField} label="Arguments" name="arguments" usual=${USUAL_ARGUMENTS} />`,
    async act({ vhost, name, type, durable, auto_delete, internal, arguments: typed }) {
      const properties = {
        type,
        durable: !!durable,
        auto_delete: !!auto_delete,
        internal: !!internal,
      };
      const given = parseTable("Arguments", typed);
      checkName(name);
      await checkTargets(vhost, given);
      await create(exchangePath({ vhost, name }), { ...properties, arguments: given });
      return ["The exchange was created.", linkTo("exchange", { vhost, name })];
    },
  });

export function Exchanges() {
  /** @type {import("../parts/listing.js").Column<import("../records.js").Exchange>[]} */
  const columns = [
    { label: "Name", sort: "name", cell: (it) => entity("exchange", it.vhost, it.name) },
    ...vhostColumn(),
    { label: "Type", sort: "type", cell: features },
    rateColumn("In", "publish_in"),
    rateColumn("Out", "publish_out"),
  ];
  return html`
    <${Heading} title="Exchanges" about="Rates count what clients publish straight to an exchange, and not what other exchanges or dead letters bring."><${Button} look="primary" icon="plus" onClick=${askToCreate}>New exchange<//><//>
    <${Listing} noun="exchanges" icon="split" source="exchanges" inVhost="exchanges/*" columns=${columns}>
      You have no permissions in any virtual host.
    <//>`;
}
