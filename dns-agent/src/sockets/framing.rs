//! DNS over TCP, where two bytes of length precede each message.

use tokio::net::{
    TcpStream,
    tcp::{ReadHalf, WriteHalf},
};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

/// The buffers start small, because there may be a thousand connections and most messages are short.
const INITIAL_BUFFER: usize = 512;

pub type MessageReader<'a> = FramedRead<ReadHalf<'a>, LengthDelimitedCodec>;
pub type MessageWriter<'a> = FramedWrite<WriteHalf<'a>, LengthDelimitedCodec>;

pub fn split(connection: &mut TcpStream) -> (MessageReader<'_>, MessageWriter<'_>) {
    let codec = LengthDelimitedCodec::builder().length_field_type::<u16>().new_codec();
    let (reader, writer) = connection.split();
    (
        FramedRead::with_capacity(reader, codec.clone(), INITIAL_BUFFER),
        FramedWrite::with_capacity(writer, codec, INITIAL_BUFFER),
    )
}
