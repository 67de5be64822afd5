"""A RabbitMQ node whose every listener, Erlang's included, is on loopback."""

import secrets
import ssl

import pika

from .packages import ensure
from .process import PASSWORD, USER, Server, free_port

# Erlang's schedulers spin while idle unless told not to, which starves tests on a small machine.
ERLANG_FLAGS = "+sbwt none +sbwtdcpu none +sbwtdio none -kernel inet_dist_use_interface {127,0,0,1}"


class Epmd(Server):
    """Erlang's name server. Nodes that share one, and with it a cookie, can form a cluster."""

    def __init__(self):
        super().__init__()
        self.cookie = secrets.token_hex(16)

    def command(self):
        return ["epmd", "-address", "127.0.0.1", "-port", str(self.port)]


class RabbitMQ(Server):
    """`config` adds lines to rabbitmq.conf. With `tls`, `tls_url` has a certificate signed by `ca_file`."""

    def __init__(self, config=None, tls=False, *, epmd=None):
        super().__init__()
        self.programs = self.install()
        self.url = f"amqp://{USER}:{PASSWORD}@127.0.0.1:{self.port}/%2F"
        self.tls_port = free_port() if tls else None
        self.tls_url = f"amqps://{USER}:{PASSWORD}@localhost:{self.tls_port}/%2F" if tls else None
        self.name = f"rabbit{self.port}@localhost"
        self.config = dict(config or {})
        self.epmd = epmd or Epmd()
        self._owns_epmd = epmd is None
        self._distribution_port = free_port()

    @property
    def ca_file(self):
        return self.folder / "ca.pem"

    def install(self):
        return ensure("rabbitmq-server").parent

    def tool(self, name):
        return [self.programs / name]

    def ctl(self, *arguments):
        """Run rabbitmqctl, which takes about a second, and return its output."""
        return self.run(*self.tool("rabbitmqctl"), "--quiet", *arguments)

    def save_queues(self):
        """Call between declaring a quorum queue and `crash`.

        The broker saves a new queue's name a moment after it answers. Killed before that, 3.10 comes back
        with the queue unusable and 4.0 with it empty, confirmed messages or not.
        """
        self.ctl("eval", "[dets:sync(Table) || Table <- dets:all()].")

    def prepare(self):
        config = {
            "listeners.tcp.1": f"127.0.0.1:{self.port}",
            "default_user": USER,
            "default_pass": PASSWORD,
            "log.console": "true",
            "log.file": "false",
            **(self._prepare_tls() if self.tls_port else {}),
            **self.config,
        }
        self.write("rabbitmq.conf", "".join(f"{name} = {value}\n" for name, value in config.items()))
        self.write("plugins", "[].\n")
        self.write("env.conf", "")
        self.write(".erlang.cookie", self.epmd.cookie).chmod(0o400)

    def launch(self):
        self.epmd.start()
        super().launch()

    def command(self):
        return self.tool("rabbitmq-server")

    def environment(self):
        return {
            "HOME": str(self.folder),
            "LC_ALL": "C.UTF-8",
            "ERL_AFLAGS": ERLANG_FLAGS,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self.epmd.port),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": f"{self.folder}/env.conf",
            "RABBITMQ_CONFIG_FILE": f"{self.folder}/rabbitmq.conf",
            "RABBITMQ_CONFIG_FILES": f"{self.folder}/conf.d",
            "RABBITMQ_ADVANCED_CONFIG_FILE": f"{self.folder}/advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.folder}/plugins",
            "RABBITMQ_MNESIA_BASE": f"{self.folder}/data",
            "RABBITMQ_LOG_BASE": f"{self.folder}/log",
            "RABBITMQ_PID_FILE": f"{self.folder}/pid",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false",
            "RABBITMQ_CTL_ERL_ARGS": "-start_epmd false",
        }

    def probe(self):
        super().probe()  # First, because pika logs a traceback for every refused connection.
        pika.BlockingConnection(pika.URLParameters(self.url)).close()
        if self.tls_port:
            ssl.get_server_certificate(("127.0.0.1", self.tls_port), ca_certs=self.ca_file, timeout=5)

    def close(self):
        super().close()
        if self._owns_epmd:
            self.epmd.close()

    def _prepare_tls(self):
        def certify(name, subject, extensions, *signer):
            self.run(
                *[ensure("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "7"],
                *["-subj", f"/CN={subject}", "-keyout", f"{name}.key", "-out", f"{name}.pem", *signer],
                *[word for extension in extensions for word in ("-addext", extension)],
            )

        certify("ca", "Throw-away CA", ["keyUsage=critical,keyCertSign"])
        # Valid for localhost alone, so that 127.0.0.1 serves as a wrong host name.
        server = ["subjectAltName=DNS:localhost", "basicConstraints=CA:FALSE"]
        certify("server", "localhost", server, "-CA", "ca.pem", "-CAkey", "ca.key")
        return {
            "listeners.ssl.1": f"127.0.0.1:{self.tls_port}",
            "ssl_options.cacertfile": self.ca_file,
            "ssl_options.certfile": self.folder / "server.pem",
            "ssl_options.keyfile": self.folder / "server.key",
        }
