//! Running the commands that manage a broker.

use std::process::Command;

use super::{Broker, leveret, run};

/// `words` are split at spaces.
pub fn command(broker: &Broker, words: &str) -> Command {
    let mut command = leveret();
    command.env("LEVERET_URL", format!("http://{}", broker.logged("listening for HTTP on ")));
    command.current_dir(broker.path("")).args(words.split(' '));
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
