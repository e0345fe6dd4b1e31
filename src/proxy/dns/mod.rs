//! The DNS listener. It answers an allowed name with a placeholder address, and never asks anyone else.

mod placeholders;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use config_translator::policy::network::HostName;
use hickory_proto::op::{Header, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::BinDecodable;
pub use placeholders::PlaceholderAddresses;
use srt_protocol::events::{AuditRecord, Operation};
use srt_protocol::relay::command_at;
use tokio::net::UdpSocket;
use tokio::task::spawn_local;

use super::client::Member;

const TTL: u32 = 30;
/// One question, with room for EDNS options.
const MAX_QUERY: usize = 1232;

type Addresses = (Ipv4Addr, Ipv6Addr);

pub fn serve(member: Rc<Member>, socket: std::net::UdpSocket) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let socket = UdpSocket::from_std(socket)?;
    spawn_local(async move {
        let mut packet = [0; MAX_QUERY];
        loop {
            if let Ok((length, asker)) = socket.recv_from(&mut packet).await
                && let Some(answer) = respond(&packet[..length], |query| {
                    look_up(&member, query, command_at(asker.ip()))
                })
            {
                let _ = socket.send_to(&answer, asker).await;
            }
        }
    });
    Ok(())
}

/// The response to a packet (RFC 1035, section 4.1), unless it is no query. `look_up` gives nothing
/// for an unknown name.
pub fn respond(
    packet: &[u8],
    look_up: impl FnOnce(&Query) -> Option<Addresses>,
) -> Option<Vec<u8>> {
    let asked = Header::from_bytes(packet).ok()?.metadata;
    if asked.message_type != MessageType::Query {
        return None;
    }
    let queries = Message::from_vec(packet).map_or(Vec::new(), |request| request.queries);
    let mut response = Message::response(asked.id, asked.op_code);
    response.metadata.authoritative = true;
    response.metadata.recursion_desired = asked.recursion_desired;
    response.metadata.recursion_available = true;
    response.metadata.response_code = match (asked.op_code, &queries[..]) {
        (OpCode::Query, [query]) => {
            response.add_query(query.clone());
            if query.query_class != DNSClass::IN {
                ResponseCode::NotImp
            } else if let Some(addresses) = look_up(query) {
                response.add_answers(records(query, addresses));
                ResponseCode::NoError
            } else {
                ResponseCode::NXDomain
            }
        }
        (OpCode::Query, _) => ResponseCode::FormErr,
        _ => ResponseCode::NotImp,
    };
    response.to_vec().ok()
}

fn records(query: &Query, (v4, v6): Addresses) -> impl Iterator<Item = Record> {
    let all = [RData::A(v4.into()), RData::AAAA(v6.into())].into_iter();
    let wanted =
        all.filter(|data| [data.record_type(), RecordType::ANY].contains(&query.query_type));
    wanted.map(|data| Record::from_rdata(query.name.clone(), TTL, data))
}

/// The name that a query asks about, unless no host could have it.
pub fn host_in(query: &Query) -> Option<HostName> {
    // A dot or an odd byte inside a label comes out escaped, which no host name accepts.
    let host = HostName::parse(&query.name.to_ascii()).ok();
    host.filter(|host| host.name().is_some())
}

fn look_up(member: &Member, query: &Query, command: u32) -> Option<Addresses> {
    let host = host_in(query)?;
    if host.is_loopback() {
        return Some((Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST));
    }
    let policy = member.gate.policy();
    let host = member.gate.qualify(host);
    let verdict = policy.may_resolve(&host);
    // The callback is asked when the port is known.
    if verdict.allowed || member.gate.can_ask() && policy.may_ask(&verdict) {
        return Some(member.gate.placeholders.borrow_mut().addresses(host));
    }
    if matches!(query.query_type, RecordType::A | RecordType::AAAA) {
        let act = AuditRecord::new(Operation::NetworkOutbound, host.to_string(), &verdict);
        (member.reporter)(AuditRecord { command, ..act });
    }
    None
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::Name;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const FOUND: Option<Addresses> = Some((Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST));

    fn query(kind: RecordType) -> Vec<u8> {
        let mut message = Message::query();
        message.add_query(Query::query(Name::from_ascii("a.test.").unwrap(), kind));
        message.to_vec().unwrap()
    }

    #[test]
    fn a_known_name_has_addresses_and_nothing_else() {
        let outcome = |kind, found| {
            let response = Message::from_vec(&respond(&query(kind), |_| found).unwrap()).unwrap();
            (response.metadata.response_code, response.answers.len())
        };
        assert_eq!(outcome(RecordType::A, FOUND), (ResponseCode::NoError, 1));
        assert_eq!(outcome(RecordType::AAAA, FOUND), (ResponseCode::NoError, 1));
        assert_eq!(outcome(RecordType::ANY, FOUND), (ResponseCode::NoError, 2));
        assert_eq!(outcome(RecordType::TXT, FOUND), (ResponseCode::NoError, 0));
        assert_eq!(outcome(RecordType::A, None), (ResponseCode::NXDomain, 0));
    }

    #[test]
    fn a_query_that_cannot_be_served_is_told_so_at_once() {
        let code = |packet: &[u8]| {
            let response = Message::from_vec(&respond(packet, |_| FOUND).unwrap()).unwrap();
            response.metadata.response_code
        };
        let whole = query(RecordType::A);
        let cut = &whole[..whole.len() - 1];
        assert_eq!(code(&whole), ResponseCode::NoError);
        assert_eq!(code(cut), ResponseCode::FormErr);
        assert_eq!(code(&[cut, &[3]].concat()), ResponseCode::NotImp, "CHAOS");
        assert_eq!(respond(&whole[..11], |_| FOUND), None);
    }

    #[test]
    fn the_answer_for_the_longest_name_fits_a_datagram_and_keeps_its_case() {
        let name = format!("{0}.{0}.{0}.{1}.", "a".repeat(63), "B".repeat(61));
        let mut message = Message::query();
        message.add_query(Query::query(
            Name::from_ascii(&name).unwrap(),
            RecordType::ANY,
        ));
        let response = respond(&message.to_vec().unwrap(), |_| FOUND).unwrap();
        assert!(response.len() <= 512);
        let answers = Message::from_vec(&response).unwrap().answers;
        assert_eq!(answers[1].name.to_ascii(), name);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_query_gets_a_small_answer_or_none(
            damage in prop::collection::vec((0..24usize, any::<u8>()), 0..4),
        ) {
            let mut packet = query(RecordType::A);
            for (at, byte) in damage {
                packet[at] = byte;
            }
            if let Some(response) = respond(&packet, |_| FOUND) {
                prop_assert!(response.len() <= 512 && response[..2] == packet[..2]);
                prop_assert_eq!(respond(&response, |_| FOUND), None);
            }
        }
    }
}
