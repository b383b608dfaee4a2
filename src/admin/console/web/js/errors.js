// The broker words its refusals as RabbitMQ does, for programs that match them. People get sentences.

/** @type {Record<string, string>} */
const TYPES = {
  longstr: "text",
  bool: "true or false",
  long: "a whole number",
  double: "a number with a fraction",
  table: "an object",
  array: "a list",
  void: "null",
};

/** @param {string} name */
const typeName = (name) => TYPES[name] ?? name;

/** @type {[RegExp, (...parts: string[]) => string][]} Each is tried on what the last has left. */
const REWORDINGS = [
  [
    /invalid arg '([^']*)' for .* of queue type rabbit_(\w+)_queue$/s,
    (name, type) => `A ${type} queue does not take ${name}`,
  ],
  [
    /invalid arg '([^']*)' for .*': (.*)$/s,
    (name, fault) => `The argument ${name} is not valid: ${fault}`,
  ],
  [/invalid property '([^']*)' for .*/s, (flag) => `Only a classic queue can be ${flag}`],
  [/\{value_negative,(-\d+)\}$/, (value) => `it cannot be negative, and is ${value}`],
  [/\{value_zero,0\}$/, () => "it must be more than 0"],
  [/\{value_too_large,(\d+)\}$/, (value) => `${value} is too large`],
  [/\{unacceptable_type,(\w+)\}$/, (type) => `it cannot be ${typeName(type)}`],
  [/"expected integer, got (\w+)"$/, (type) => `it must be a whole number, not ${typeName(type)}`],
  [/name_too_long$/, () => "it is longer than 255 bytes"],
  [/unsupported_queue_type$/, () => "it must be classic, quorum or stream"],
  [/invalid_overflow$/, () => "it must be drop-head, reject-publish or reject-publish-dlx"],
  [/invalid_dlx_strategy$/, () => "it must be at-most-once or at-least-once"],
  [/invalid_delayed_retry_type$/, () => "it must be all, failed, returned or disabled"],
  [/invalid_max_age$/, () => "it must be a number with Y, M, D, h, m or s, such as 7D"],
  [/routing_key_but_no_dlx_defined$/, () => "it needs an x-dead-letter-exchange too"],
  [
    /^Invalid x-match field .*/s,
    () => "The argument x-match must be all, any, all-with-x or any-with-x",
  ],
  [/^Login failed: invalid credentials$/, () => "The username or the password is wrong"],
  [/^Not (\w+) user$/, (tag) => `This needs a user with the tag ${tag}`],
  [
    /^User not authorised to access virtual host$/,
    () => "You have no permissions in this virtual host",
  ],
  [/^Not Found$/, () => "It does not exist, or has been deleted"],
  [/^no (queue|exchange) /, (kind) => `There is no ${kind} `],
];

/** @param {string} reason */
export function sentence(reason) {
  const text = REWORDINGS.reduce(
    (text, [pattern, reword]) => text.replace(pattern, (_, ...parts) => reword(...parts)),
    reason,
  );
  // A reason may begin with the name of a field, whose case matters.
  return text.replace(/^[a-z](?=[a-z]* )/, (it) => it.toUpperCase()).replace(/(?<![.?!])$/, ".");
}
