//! Running the commands that manage a broker.

use std::os::unix::process::CommandExt;
use std::process::Command;

use super::{Broker, leveret, run};

/// `words` are split at spaces.
pub fn command(broker: &Broker, words: &str) -> Command {
    let mut command = leveret();
    command.env("LEVERET_URL", format!("http://{}", broker.logged("listening for HTTP on ")));
    command.current_dir(broker.path("")).args(words.split(' '));
    command
}

/// One of RabbitMQ's commands, called by its name, which is the first of `words`.
pub fn rabbitmq(broker: &Broker, words: &str) -> Command {
    let (mut command, mut words) = (leveret(), words.split(' '));
    command.arg0(words.next().unwrap()).args(words).current_dir(broker.path(""));
    command.env("LEVERET_DATA_DIR", broker.data_dir()).env("LEVERET_RABBITMQ_DIR", broker.path(""));
    command
}

#[track_caller]
pub fn done(command: &mut Command) -> String {
    let exit = run(command);
    assert!(exit.status.success(), "{exit:?}");
    exit.output
}

#[track_caller]
pub fn failed(command: &mut Command) -> String {
    let exit = run(command);
    assert!(!exit.status.success(), "{exit:?}");
    exit.output
}

#[track_caller]
pub fn ok(broker: &Broker, words: &str) -> String {
    done(&mut command(broker, words))
}
