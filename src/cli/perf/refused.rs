//! PerfTest's flags that `leveret perf` does not have, and what to do in their place.

/// Each flag's spellings, where one that ends in `*` stands for all that begin so, and the advice.
const REFUSED: &[(&str, &str)] = &[
    (
        "-mh --metrics-help -mda* -mdd -mdh -mds -mdu --metrics-datadog* -mjx --metrics-jmx",
        "its metrics are for Prometheus, with --metrics-prometheus",
    ),
    (
        "-mc --metrics-client -mcl --metrics-class-loader -mjm -mjgc -mjp -mjt --metrics-jvm-* --metrics-processor",
        "it runs on no JVM",
    ),
    (
        "-ei --expected-instances -isn -ist --instance-sync-*",
        "each instance starts at once; one with several --cpus does the work of many",
    ),
    ("-o2* --oauth2-*", "give the token as the password in the URI"),
    (
        "-env --env --environment-variables",
        "it reads no variable but LEVERET_PERF_URI; keep settings in a workload file",
    ),
    ("-se --sasl-external", "add ?auth_mechanism=external to the URI"),
    ("-sni --server-name-indication", "add ?server_name_indication=NAME to the URI"),
    (
        "-K --random-routing-key -rkcs --routing-key-cache-size",
        "--keys N has each publisher take many keys in turn",
    ),
    (
        "-S --slow-start -csd --consumer-start-delay",
        "fill a named queue with -y 0, and start its consumers in a second run with -x 0",
    ),
    ("-E --exclusive", "without --queue, each consumer has a new queue of its own"),
    ("-qf --queue-file", "name the queues with --queue-pattern"),
    ("-sul --servers-up-limit", "every URI must answer when the run starts"),
    (
        "-cri --connection-recovery-interval",
        "it reconnects at once, with several URIs or --reconnect",
    ),
    ("-cal --connection-allocation", "connections take the URIs in turn"),
    (
        "-tsbs --tcp-send-buffer-size -trbs --tcp-receive-buffer-size -tnd --tcp-no-delay",
        "it sets its sockets' options itself",
    ),
    ("-v --version", "`leveret --version` gives the version"),
];

/// Why this argument is refused, if it is such a flag.
pub(super) fn refusal(argument: &str) -> Option<String> {
    let name = argument.split_once('=').map_or(argument, |(name, _)| name);
    let matches = |it: &str| it.strip_suffix('*').map_or(it == name, |it| name.starts_with(it));
    let (_, advice) = REFUSED.iter().find(|(flags, _)| flags.split(' ').any(matches))?;
    Some(format!("leveret perf does not have PerfTest's {name}: {advice}"))
}
