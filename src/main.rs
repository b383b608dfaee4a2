//! The `leveret` command.

fn main() -> std::process::ExitCode {
    leveret::cli::run()
}
