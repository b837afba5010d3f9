# Writes FILES, which has | between paths, into the C source OUTPUT as wm_${KIND}_file_texts, named relative to ROOT.
string(REPLACE "|" ";" paths "${FILES}")
foreach(path IN LISTS paths)
  file(RELATIVE_PATH name "${ROOT}" "${path}")
  list(APPEND names "${name}")
endforeach()
list(SORT names)
set(count 0)
foreach(name IN LISTS names)
  file(READ "${ROOT}/${name}" hex HEX)
  string(APPEND everything "${name}:${hex}\n")
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const unsigned char file_${count}[] = {${bytes}0};\n")
  string(APPEND name_list "\"${name}\", ")
  string(APPEND text_list "(const char *)file_${count}, ")
  math(EXPR count "${count} + 1")
endforeach()
string(SHA256 digest "${everything}")
file(WRITE "${OUTPUT}" "${arrays}const int wm_${KIND}_file_count = ${count};
const char *const wm_${KIND}_file_names[] = {${name_list}};
const char *const wm_${KIND}_file_texts[] = {${text_list}};
const char wm_${KIND}_files_digest[] = \"${digest}\";
")
