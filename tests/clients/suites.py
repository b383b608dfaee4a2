"""The suites: where each comes from, how it is pointed at the broker, and what is never started."""

import json
import re

from gate import HERE, HOST, PASSED, Pytest, Suite, edit, first_match, library_path, sh, unpack_debs, untar


class PyAmqp(Pytest):
    name = "py-amqp"
    sdist = "amqp==5.4.2"
    paths = ["t/integration/test_rmq.py"]
    leave_out = ["tls"]  # two of these dial a public host

    def install(self):
        super().install()
        # RabbitMQ may still hold the last test's exclusive queue after close-ok: give each its own.
        edit(self.source / self.paths[0], "'py-amqp-unittest'", "self.connection._connection_id")

    def env(self, run):
        return {"RABBITMQ_HOST": HOST, "RABBITMQ_5672_TCP": run.port}


class Amqp091Go(Suite):
    name = "amqp091-go"
    package = "usr/share/gocode/src/github.com/rabbitmq/amqp091-go"
    leave_out = ["Issue136"]  # opens 80,000 channels, which takes RabbitMQ too long

    def install(self):
        unpack_debs(
            self.home,
            "golang-github-rabbitmq-amqp091-go-dev=1.5.0-*",
            "golang-uber-goleak-dev",
            "golang-1.19-go",
            "golang-1.19-src",
        )
        source, go = self.home / self.package, self.home / "usr/lib/go-1.19"
        # Upstream passes some tests unseen when the product is not RabbitMQ. Here they always run.
        edit(source / "integration_test.go", 'ok && server == "RabbitMQ"', "ok && server != nil")
        edit(source / "integration_test.go", 'product.(string) == "RabbitMQ"', "product != nil")
        sh(
            go / "bin/go",
            "test",
            "-c",
            "-vet=off",
            "-tags",
            "integration",
            "-o",
            self.home / "tests",
            cwd=source,
            env={
                "GOROOT": str(go),
                "GOPATH": str(self.home / "usr/share/gocode"),
                "GOCACHE": str(self.home / "build"),
                "GO111MODULE": "off",
                "GOFLAGS": "",
                "CGO_ENABLED": "0",
            },
        )

    def collect(self, run):
        files = [self.home / self.package / name for name in ("integration_test.go", "connection_test.go")]
        return [test for file in files for test in re.findall(r"^func (Test\w+)\(t ", file.read_text(), re.M)]

    def run_one(self, run, test):
        status, output = run.call(
            [self.home / "tests", "-test.v", "-test.run", f"^{test}$"],
            run.test_seconds,
            env={"AMQP_URL": run.url + "/"},
        )
        if f"--- PASS: {test} " in output:
            return PASSED
        return first_match(r"^panic: .*|^ +\w+_test\.go:\d+: .*(?=\n--- FAIL)", output, status)


class AioPika(Pytest):
    name = "aio-pika"
    sdist = "aio-pika==10.2.1"
    packages = ["aiomisc-pytest", "shortuuid"]
    paths = [
        f"tests/test_{name}.py"
        for name in (
            "amqp",
            "consumer_cancel_recovery",
            "consumer_publish_errors",
            "json_rpc",
            "master",
            "nowait",
            "robust_binding_identity",
            "rpc",
        )
    ]
    leave_out = [
        "test_connection_refused",  # dials another port
        "test_big_message",  # over RabbitMQ's default limit of 16 MiB
        r"[\[-]connect_robust",  # the same tests again, through the reconnecting wrapper
    ]

    def install(self):
        super().install()
        conftest = self.source / "tests/conftest.py"
        # Upstream starts a container. Its leak check tests the client alone, and is slow.
        edit(conftest, "= check_docker_available()", "= None")
        edit(conftest, "@pytest.fixture(autouse=True)", "@pytest.fixture")
        with conftest.open("a") as file:
            file.write(
                "\n\n@pytest.fixture(scope='session')\ndef rabbitmq_container():\n"
                "    from os import environ\n"
                f"    return ContainerInfo('', {{'5672/tcp': int(environ['BROKER_PORT'])}}, '{HOST}')\n"
                "\n\ndel docker\n"
            )


class Amqplib(Suite):
    name = "amqplib"
    files = ["channel_api", "callback_api", "connect"]
    # The other tests of connect.js dial fixed addresses or need no broker.
    leave_out = ["^connect: (?!Connect API using (plain|amqplain) credentials)", "versionGreaterThan"]

    def install(self):
        sh("npm", "pack", "amqplib@0.10.9", cwd=self.home)
        untar(next(self.home.glob("*.tgz")), self.home / "source")
        sh(
            "npm",
            "install",
            "--prefix",
            self.home,
            "--ignore-scripts",
            "--no-audit",
            "--no-fund",
            "mocha@9.2.2",
            "buffer-more-ints@1.0.0",
            "url-parse@1.5.10",
        )

    def mocha(self, run, file, seconds, *options):
        return run.call(
            [
                "node",
                self.home / "node_modules/mocha/bin/_mocha",
                "--ui",
                "tdd",
                "--exit",
                "--reporter",
                "json-stream",
                *options,
                f"test/{file}.js",
            ],
            seconds,
            cwd=self.home / "source",
            env={"URL": run.url},
        )

    @staticmethod
    def events(output, kind):
        return [json.loads(line)[1] for line in output.splitlines() if line.startswith(f'["{kind}",')]

    def collect(self, run):
        return list(
            dict.fromkeys(
                f"{file}: {test['fullTitle']}"
                for file in self.files
                for test in self.events(self.mocha(run, file, 30, "--dry-run")[1], "pass")
            )
        )

    def run_one(self, run, test):
        file, title = test.split(": ", 1)
        status, output = self.mocha(
            run, file, run.test_seconds, "--timeout", "10000", "--grep", f"^{re.escape(title)}$"
        )
        if status == 0 and self.events(output, "pass"):
            return PASSED
        return first_match(r'(?<="err":")(\\.|[^"])*', output, status)


class Kombu(Pytest):
    name = "kombu"
    sdist = "kombu==5.7.0"
    paths = ["t/integration/test_py_amqp.py"]
    leave_out = ["Failover", "test_failed_", "AutoRetry"]  # these dial other ports

    def install(self):
        super().install()
        # This test leaves its messages behind, and would fail on a second run.
        last_line = "assert received_message_bodies[3] == {'msg': 'third'}\n"
        edit(
            self.source / "t/integration/common.py", last_line, last_line + " " * 16 + "test_queue(channel).delete()\n"
        )

    def env(self, run):
        return {"RABBITMQ_HOST": HOST, "RABBITMQ_5672_TCP": run.port}


class Celery(Pytest):
    name = "celery"
    packages = ["celery==5.7.0"]
    source = HERE / "own"
    paths = ["test_celery.py"]
    test_seconds = 60


class AmqpTools(Pytest):
    name = "amqp-tools"
    source = HERE / "own"
    paths = ["test_amqp_tools.py"]

    def install(self):
        super().install()
        unpack_debs(self.home, "amqp-tools=0.11.0-*", "librabbitmq4=0.11.0-*", "libpopt0")

    def env(self, run):
        return {"AMQP_TOOLS": self.home / "usr/bin", "LD_LIBRARY_PATH": library_path(self.home)}


ALL = [PyAmqp(), Amqp091Go(), AioPika(), Amqplib(), Kombu(), Celery(), AmqpTools()]
