//! `scripts/host-check`, on a made-up machine.

use std::process::Command;

use tempfile::TempDir;

#[test]
fn host_check_names_only_what_is_wrong_with_the_chosen_cpus() {
    let root = TempDir::new().unwrap();
    for (path, text) in [
        ("sys/devices/system/cpu/online", "0-11"),
        ("sys/devices/system/cpu/isolated", "2,10-11"),
        ("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", "ondemand"),
        ("sys/devices/system/cpu/cpu2/cpufreq/scaling_governor", "performance"),
        ("sys/devices/system/cpu/cpu2/topology/thread_siblings_list", "2,8"),
        ("sys/devices/system/cpu/cpu3/cpuidle/state2/latency", "133"),
        ("proc/irq/9/effective_affinity_list", "0"),
        ("proc/irq/24/effective_affinity_list", "3-4"),
        ("proc/sys/kernel/io_uring_disabled", "2"),
        ("proc/sys/kernel/osrelease", "5.15.0-generic"),
    ] {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/host-check"));
    let output = command.arg("2-3").env("ROOT", root.path()).output().unwrap();
    let words = String::from_utf8(output.stdout).unwrap();
    let words = words.split_whitespace().collect::<Vec<_>>().join(" ");
    for finding in [
        "ok kernel",
        "CHANGE io_uring",
        "ok governor performance ok",
        "CHANGE idle states the deepest takes 133 µs",
        "ok hyperthreads",
        "CHANGE isolation shared with other tasks: 3 -> boot with isolcpus=2,3",
        "CHANGE IRQ affinity 1 interrupts",
    ] {
        assert!(words.contains(finding), "{finding}: {words}");
    }
    assert_eq!(output.status.code(), Some(1));
}
