//! Lookups through programs that people run, each with the resolver that it comes with.
//!
//! Every client makes one attempt at each lookup, so a lookup that waits for its timeout fails.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpStream},
    path::PathBuf,
    process::Command,
};

use crate::{
    eventually,
    namespace::Namespace,
    node::DNS,
    process::{self, Process},
    stub::StubResolver,
};

/// glibc waits for ever for a reply over TCP, so a client is ended after this many seconds.
const TIME_LIMIT: &str = "20";

/// dnspython is installed for Debian's Python, which need not be the first on `PATH`.
const PYTHON: &str = "/usr/bin/python3";

/// Proxies to port 81 of the host that a request names. If that is closed, nginx tries every
/// address that it has found, and the response lists them. It would repeat a query after 5 s.
const NGINX_CONFIG: &str = "
    daemon off; master_process off; pid /run/nginx.pid; events {}
    http {
        access_log off;
        client_body_temp_path /run; proxy_temp_path /run; fastcgi_temp_path /run;
        uwsgi_temp_path /run; scgi_temp_path /run;
        resolver NAMESERVER; resolver_timeout 4s;
        server {
            listen 127.0.0.1:80;
            location / { proxy_pass http://$arg_host:81; error_page 502 = @tried; }
            location @tried { return 200 $upstream_addr; }
        }
    }";

pub enum RealClient {
    /// `getaddrinfo`.
    Glibc,
    /// `getaddrinfo` with the option `use-vc`.
    GlibcOverTcp,
    /// `getaddrinfo`, in a program that is built with musl.
    Musl(StubResolver),
    /// `dig`, at this server.
    Dig(IpAddr),
    /// The resolver that is written in Go.
    Go,
    /// `dns.resolve4` and `dns.resolveSrv`, which use c-ares.
    Node,
    /// `InetAddress`, and JNDI for SRV.
    Java,
    /// `socket.getaddrinfo`, and dnspython for SRV.
    Python,
    /// The `resolver` directive, in what `start_nginx` returns.
    Nginx(Process),
}

/// Gives a namespace a `resolv.conf` that names the DNS Service and allows one attempt.
pub fn allow_one_attempt(namespace: &Namespace) {
    namespace.write("etc/resolv.conf", format!("nameserver {DNS}\noptions timeout:5 attempts:1\n"));
}

impl RealClient {
    /// Looks up the names in turn, and returns the sorted answers to each, or else what the client
    /// said when it failed. If the names begin with an underscore, the answers are the targets of
    /// their SRV records, and otherwise their addresses.
    pub fn look_up(&self, from: &Namespace, names: &[String]) -> Result<Vec<Vec<String>>, String> {
        let sort = |text: &String| {
            let words = text.split_whitespace().map(|word| word.trim_end_matches('.').to_owned());
            let mut answers = Vec::from_iter(words);
            answers.sort();
            answers
        };
        Ok(self.print_answers(from, names)?.iter().map(sort).collect())
    }

    fn print_answers(&self, from: &Namespace, names: &[String]) -> Result<Vec<String>, String> {
        let is_srv = names[0].starts_with('_');
        let command = || {
            let mut command = from.command("timeout");
            command.arg(TIME_LIMIT);
            command
        };
        let lines = |command: &mut Command| {
            Ok(run(command.args(names))?.lines().map(str::to_owned).collect())
        };
        let each = names.iter();
        match self {
            Self::Glibc => each.map(|name| getent(&mut command(), name)).collect(),
            Self::GlibcOverTcp => {
                each.map(|name| getent(command().env("RES_OPTIONS", "use-vc"), name)).collect()
            }
            Self::Musl(stub) => Ok(each.map(|name| stub.addresses(from, name)).collect()),
            Self::Dig(server) => {
                let dig = ["dig", "+short", "+tries=1", &format!("@{server}")];
                each.map(|name| run(command().args(dig).arg(name))).collect()
            }
            Self::Go => lines(command().arg(built_clients().join("lookups-go"))),
            Self::Node => lines(command().args(["node", "-e", &node_script(is_srv)])),
            Self::Java => {
                let java = ["java", "-XX:-UsePerfData", "-XX:TieredStopAtLevel=1", "-cp"];
                lines(command().args(java).arg(built_clients()).arg("Lookups"))
            }
            Self::Python => lines(command().args([PYTHON, "-c", &python_script(is_srv)])),
            Self::Nginx(_) => each.map(|name| ask_nginx(from, name)).collect(),
        }
    }
}

pub(crate) fn built_clients() -> PathBuf {
    let folder = std::env::var_os("LAB_CLIENTS");
    folder.expect("LAB_CLIENTS must name the built clients: `cargo xtask test` sets it").into()
}

pub(crate) fn run(command: &mut Command) -> Result<String, String> {
    let output = process::output(command);
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    match output.status.code() {
        Some(0) => Ok(out),
        Some(124) => Err(format!("it hung for {TIME_LIMIT} s")),
        _ => Err(format!("{}: {}", output.status, if errors.is_empty() { out } else { errors })),
    }
}

/// `getent` prints each address once for every type of socket.
fn getent(command: &mut Command, name: &str) -> Result<String, String> {
    let text = run(command.args(["getent", "ahosts", name]))?;
    let addresses = text.lines().filter_map(|line| Some(line.split_once("STREAM")?.0));
    Ok(addresses.collect())
}

fn node_script(is_srv: bool) -> String {
    let answers = match is_srv {
        true => "(await resolver.resolveSrv(name)).map(record => record.name)",
        false => "await resolver.resolve4(name)",
    };
    format!(
        "const resolver = new dns.promises.Resolver({{timeout: 5000, tries: 1}}); (async () => {{ \
         for (const name of process.argv.slice(1)) console.log(...{answers}) }})()"
    )
}

fn python_script(is_srv: bool) -> String {
    let (module, answers) = match is_srv {
        // The lifetime is no longer than the timeout, which leaves no time for a second attempt.
        true => {
            ("dns.resolver", "it.target for it in dns.resolver.resolve(name, 'SRV', lifetime=5)")
        }
        false => {
            ("socket", "it[4][0] for it in socket.getaddrinfo(name, 80, 0, socket.SOCK_STREAM)")
        }
    };
    format!("import sys, {module}\nfor name in sys.argv[1:]: print(*({answers}))")
}

/// A namespace can run only one at a time.
pub fn start_nginx(from: &Namespace) -> Process {
    let close = "type filter hook output priority 0\ntcp dport 81 reject with tcp reset";
    from.nft("nginx", &format!("chain close {{\n{close}\n}}"));
    let config = from.write("nginx.conf", NGINX_CONFIG.replace("NAMESERVER", &DNS.to_string()));
    let mut nginx = Process::start(from.command("nginx").args(["-e", "stderr", "-c"]).arg(config));
    eventually("nginx listens", || {
        nginx.assert_running();
        from.enter(|| TcpStream::connect("127.0.0.1:80")).is_ok()
    });
    nginx
}

fn ask_nginx(from: &Namespace, name: &str) -> Result<String, String> {
    let mut stream = from.enter(|| TcpStream::connect("127.0.0.1:80")).unwrap();
    stream.write_all(format!("GET /?host={name} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    match response.split_once("\r\n\r\n") {
        Some((_, tried)) if tried.ends_with(":81") => Ok(tried.replace(":81", "").replace(',', "")),
        _ => Err(format!("it found no address for {name}")),
    }
}
