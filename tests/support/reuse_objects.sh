#!/bin/sh
# A compiler launcher for emitted folders, which share support/ and two kernels: reuse_objects.sh CACHE COMMAND...
# It reuses a result if the flags are the same but for the folder, and so are the source and the folder's headers that
# it read. The source comes last, and a cache serves one build at a time.
set -e
cache=$1
shift
for source; do :; done
case $source in
*/support/*.c) folder=${source%/support/*} ;;
*_general.cu | *_repack.cu) folder=${source%/*} && set -- "$@" -MD -MF general.d ;;
*) exec "$@" ;;
esac

flags=$NVCC_APPEND_FLAGS last=
for word; do
    case $last:$word in
    -o:*) result=$word ;;
    -MF:*) depends=$word ;;
    -MT:* | *:-D*_EXPORTS | *:"$source") ;;
    *) flags="$flags ${word#*"$folder"}" ;;
    esac
    last=$word
done
key=$(echo "$flags" | cat - "$source" | sha256sum)
entry=$cache/${key%% *}

if [ -f "$entry.sums" ] && (cd "$folder" && exec sha256sum --check --status "$entry.sums"); then
    exec cp "$entry" "$result"
fi
"$@"
cp "$result" "$entry"
files=$(grep -oE "/${folder##*/}/(support|kernels)/[^ :]+" "$depends" | cut -d/ -f3-)
[ -z "$files" ] || (cd "$folder" && exec sha256sum $files) >"$entry.sums"
