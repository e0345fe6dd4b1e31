//! A stub resolver that works from copies of `hosts` and `resolv.conf`. Under an engine the
//! container can write the originals, and the system's resolver would read the node's.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Header, Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_proto::serialize::binary::BinDecodable;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::name_files::hosts_entries;

/// The text of the two files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NameFiles {
    pub hosts: String,
    pub resolv_conf: String,
}

pub struct Snapshot {
    hosts: HashMap<String, Vec<IpAddr>>,
    servers: Vec<SocketAddr>,
    search: Vec<String>,
    ndots: usize,
    attempts: u32,
    patience: Duration,
}

impl Snapshot {
    pub fn new(files: NameFiles) -> Self {
        let mut hosts = HashMap::<_, Vec<_>>::new();
        for (address, names) in hosts_entries(&files.hosts) {
            for name in names {
                let addresses = hosts.entry(name.to_ascii_lowercase()).or_default();
                addresses.push(address.to_canonical());
            }
        }
        let (config, _) = resolv_conf::Config::parse_with_errors(files.resolv_conf.as_bytes());
        let servers = config.get_nameservers_or_local().into_iter();
        let search = config.get_last_search_or_domain();
        let search = search.map(|domain| domain.trim_matches('.').to_owned());
        Self {
            hosts,
            servers: servers.map(|ip| SocketAddr::new(ip.into(), 53)).collect(),
            search: search.filter(|domain| !domain.is_empty()).collect(),
            ndots: config.ndots as usize,
            attempts: config.attempts.clamp(1, 5),
            patience: Duration::from_secs(config.timeout.clamp(1, 30).into()),
        }
    }

    /// With the full name that answered.
    pub async fn look_up(&self, name: &str) -> io::Result<(Vec<IpAddr>, String)> {
        if let Some(addresses) = self.hosts.get(name) {
            return Ok((addresses.clone(), name.to_owned()));
        }
        let mut failure = io::Error::other("no such host");
        for candidate in self.candidates(name) {
            let Ok(name) = Name::from_ascii(&candidate) else {
                continue;
            };
            let (v6, v4) = tokio::join!(
                self.ask(&name, RecordType::AAAA),
                self.ask(&name, RecordType::A)
            );
            let mut addresses = Vec::new();
            for outcome in [v6, v4] {
                match outcome {
                    Ok(found) => addresses.extend(found),
                    Err(error) => failure = error,
                }
            }
            if !addresses.is_empty() {
                return Ok((addresses, candidate));
            }
            if failure.kind() == io::ErrorKind::TimedOut {
                break;
            }
        }
        Err(failure)
    }

    /// The full names to try, in the order of resolv.conf(5).
    fn candidates(&self, name: &str) -> Vec<String> {
        let searched = self.search.iter().map(|domain| format!("{name}.{domain}."));
        let mut candidates: Vec<_> = searched.collect();
        let bare_first = name.matches('.').count() >= self.ndots;
        let place = if bare_first { 0 } else { candidates.len() };
        candidates.insert(place, format!("{name}."));
        candidates
    }

    async fn ask(&self, name: &Name, kind: RecordType) -> io::Result<Vec<IpAddr>> {
        let mut failure = io::Error::other("no name server is set");
        for &server in (0..self.attempts).flat_map(|_| &self.servers) {
            let mut query = Message::query();
            query.metadata.recursion_desired = true;
            query.add_query(Query::query(name.clone(), kind));
            let response = timeout(self.patience, exchange(server, &query)).await;
            match response.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(response) => match response.metadata.response_code {
                    ResponseCode::NoError | ResponseCode::NXDomain => {
                        return Ok(addresses(&response));
                    }
                    code => failure = io::Error::other(format!("the name server says: {code}")),
                },
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

/// Asks over UDP, and over TCP if the answer does not fit.
async fn exchange(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let packet = query.to_vec().map_err(io::Error::other)?;
    let answering = |bytes: &[u8]| {
        Message::from_vec(bytes).ok().filter(|response| {
            response.metadata.message_type == MessageType::Response
                && response.metadata.id == query.metadata.id
                && response.queries == query.queries
        })
    };
    let any: IpAddr = match server {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&packet).await?;
    let mut bytes = vec![0; 4096];
    loop {
        let length = socket.recv(&mut bytes).await?;
        // A truncated answer may end in the middle of a record, so only its header is read.
        let header = Header::from_bytes(&bytes[..length]).map(|header| header.metadata);
        if header.is_ok_and(|header| header.truncation && header.id == query.metadata.id) {
            break;
        }
        if let Some(response) = answering(&bytes[..length]) {
            return Ok(response);
        }
    }
    let mut stream = TcpStream::connect(server).await?;
    let length = u16::try_from(packet.len()).map_err(io::Error::other)?;
    (stream.write_all(&[&length.to_be_bytes(), &packet[..]].concat())).await?;
    bytes.resize(stream.read_u16().await?.into(), 0);
    stream.read_exact(&mut bytes).await?;
    answering(&bytes).ok_or_else(|| io::Error::other("the name server's answer is malformed"))
}

fn addresses(response: &Message) -> Vec<IpAddr> {
    let address = |data: &RData| match data {
        RData::A(v4) => Some(IpAddr::V4(v4.0)),
        RData::AAAA(v6) => Some(v6.0.to_canonical()),
        _ => None,
    };
    let records = response.answers.iter();
    records.filter_map(|record| address(&record.data)).collect()
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::OpCode;
    use hickory_proto::rr::Record;
    use tokio::net::TcpListener;

    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    fn snapshot(resolv_conf: &str) -> Snapshot {
        Snapshot::new(NameFiles {
            hosts: "192.0.2.9 Fixed.test".into(),
            resolv_conf: resolv_conf.into(),
        })
    }

    /// Knows one name, whose address it gives only over TCP.
    fn answer(packet: &[u8], over_tcp: bool) -> Vec<u8> {
        let request = Message::from_vec(packet).unwrap();
        let query = &request.queries[0];
        let mut response = Message::response(request.metadata.id, OpCode::Query);
        response.add_query(query.clone());
        if query.name.to_ascii() == "db.svc.test." && query.query_type == RecordType::A {
            response.metadata.truncation = !over_tcp;
            let record = Record::from_rdata(query.name.clone(), 1, RData::A(ADDRESS.into()));
            response.add_answer(record);
        }
        let mut bytes = response.to_vec().unwrap();
        bytes.truncate(bytes.len() - usize::from(response.metadata.truncation));
        bytes
    }

    #[test]
    fn ndots_decides_whether_the_search_list_comes_first() {
        let snapshot = snapshot("search svc.test\noptions ndots:2 unheard-of\n");
        assert_eq!(snapshot.candidates("a.b"), ["a.b.svc.test.", "a.b."]);
        assert_eq!(snapshot.candidates("a.b.c"), ["a.b.c.", "a.b.c.svc.test."]);
    }

    #[tokio::test]
    async fn names_come_from_the_file_then_the_search_list_and_tcp_if_need_be() {
        // A port that is free for TCP may be taken for UDP.
        let (tcp, udp) = loop {
            let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
            match UdpSocket::bind(tcp.local_addr().unwrap()).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                udp => break (tcp, udp.unwrap()),
            }
        };
        let mut snapshot = snapshot("search other.test svc.test\n");
        snapshot.servers = vec![udp.local_addr().unwrap()];
        tokio::spawn(async move {
            let mut packet = [0; 512];
            while let Ok((length, asker)) = udp.recv_from(&mut packet).await {
                let response = answer(&packet[..length], false);
                udp.send_to(&response, asker).await.unwrap();
            }
        });
        tokio::spawn(async move {
            let (mut stream, _) = tcp.accept().await.unwrap();
            let mut packet = vec![0; stream.read_u16().await.unwrap().into()];
            stream.read_exact(&mut packet).await.unwrap();
            let response = answer(&packet, true);
            let length = response.len().try_into().unwrap();
            stream.write_u16(length).await.unwrap();
            stream.write_all(&response).await.unwrap();
        });
        let fixed = snapshot.look_up("fixed.test").await.unwrap().0;
        assert_eq!(fixed, [Ipv4Addr::new(192, 0, 2, 9)]);
        assert_eq!(snapshot.look_up("db").await.unwrap().0, [ADDRESS]);
        assert!(snapshot.look_up("absent").await.is_err());
    }
}
