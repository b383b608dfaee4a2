//! The `leveret` command.

/// glibc's allocator keeps tens of megabytes after a burst, and is slower at small blocks.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    leveret::cli::run()
}
