// The login. The address stays as it is, so a shared link opens once it succeeds.

import { endOfSession, logIn } from "../api.js";
import { html } from "../html.js";
import { Button, Notice } from "../parts/basics.js";
import { Field, Form } from "../parts/form.js";
import { Brand } from "../parts/shell.js";

/** @param {import("../parts/form.js").Values} values */
const submit = ({ username, password }) => logIn(username, password);

export const Login = () => html`
  <main class="login">
    <h1><${Brand} /></h1>
    <div class="card">
      <${Form} submit=${submit} buttons=${html`<${Button} type="submit" look="primary">Log in<//>`}>
        ${endOfSession.value && html`<${Notice} tone="warn">Your session has ended, as ${endOfSession.value}.<//>`}
        <${Field} label="Username" name="username" autocomplete="username" required autofocus />
        <${Field} label="Password" name="password" type="password" autocomplete="current-password" required />
      <//>
    </div>
  </main>`;
